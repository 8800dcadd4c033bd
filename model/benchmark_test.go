package model_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/tensor"
)

// BenchmarkBlock times one resident block of Llama 3.2 1B and of Llama 3 8B, on 4 windows of 512
// tokens. It runs on the CPU or, under the build tag cuda, on the first card.
func BenchmarkBlock(b *testing.B) {
	for _, shape := range []struct {
		name                 string
		hidden, intermediate int
	}{{"1B", 2048, 8192}, {"8B", 4096, 14336}} {
		b.Run(shape.name, func(b *testing.B) {
			source := New(b, Keys{
				"hidden_size": shape.hidden, "intermediate_size": shape.intermediate,
				"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 1,
			}).Open(b)
			dense := Convert(b, source, codec.Dense{DType: tensor.BF16})
			packed := Convert(b, dense, format.NF4{DoubleQuant: true})
			b.Run("bf16/forward", func(b *testing.B) { benchmarkBlock(b, dense, false) })
			b.Run("nf4/forward", func(b *testing.B) { benchmarkBlock(b, packed, false) })
			b.Run("nf4/backward", func(b *testing.B) { benchmarkBlock(b, packed, true) })
		})
	}
}

func benchmarkBlock(b *testing.B, m *codec.Model, backward bool) {
	const windows, seqLen = 4, 512
	dev := tensor.NewDevice(benchmarkBackend(b))
	defer dev.Close()
	dev.SetPrecision(tensor.Fast)
	stored := Must(model.Open(dev, m))(b)
	hidden := Must(stored.Embed(Tokens(1, windows*seqLen, stored.Vocabulary)))(b).Reshape(windows, seqLen, -1)
	err := model.Stream(b.Context(), stored.Places(), func(_ model.Place, block *model.Block) error {
		once := func() error {
			if backward {
				block.Forward(hidden.Variable()).BackwardWith(hidden)
			} else {
				block.Forward(hidden)
			}
			return dev.Sync()
		}
		err := dev.Scope(once) // waits for the upload and fills the allocator's pools
		for err == nil && b.Loop() {
			err = dev.Scope(once)
		}
		return err
	})
	if err != nil {
		b.Fatal(err)
	}
	tokensPerSecond := float64(b.N*windows*seqLen) / b.Elapsed().Seconds()
	b.ReportMetric(tokensPerSecond, "tokens/s")
	if !backward {
		b.ReportMetric(tokensPerSecond*stored.FlopsPerToken(seqLen)/1e9, "GFLOP/s")
	}
}

// BenchmarkTrainingStep times forward, backward and AdamW on a block of SmolLM2-135M whose weights
// all need gradients, on one window of 512 tokens.
func BenchmarkTrainingStep(b *testing.B) {
	const seqLen = 512
	config := Must(model.ParseConfig(Config(b, Keys{
		"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3,
		"num_hidden_layers": 1,
	})))(b)
	for precision, name := range []string{tensor.Exact: "Exact", tensor.Fast: "Fast", tensor.Mixed: "Mixed"} {
		b.Run(name, func(b *testing.B) {
			dev, random := tensor.NewDevice(benchmarkBackend(b)), rand.New(rand.NewPCG(1, 2))
			defer dev.Close()
			dev.SetPrecision(tensor.Precision(precision))
			variables, hidden := config.NewVariables(dev, random), dev.Normal(random, tensor.F32, 1, seqLen, config.Hidden)
			optimizer := tensor.NewAdamW(slices.Collect(maps.Values(variables))...)
			step := func() error {
				config.NewBlock(0, variables).Forward(hidden).BackwardWith(hidden)
				optimizer.Step()
				optimizer.ZeroGrad()
				return dev.Sync()
			}
			for b.Loop() {
				if err := dev.Scope(step); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
