package model_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

var window = Tokens(1, 12, 40)

func TestTiedEmbeddingsHoweverStored(t *testing.T) {
	tied := func() Checkpoint { return New(t, Keys{"tie_word_embeddings": true}) }
	want := logits(t, tied().Open(t), window)

	c := tied()
	c.Weights[model.HeadName] = c.Weights[model.EmbeddingName]
	requireClose(t, "both stored", logits(t, c.Open(t), window), want, 0)
	delete(c.Weights, model.EmbeddingName)
	requireClose(t, "only the head stored", logits(t, c.Open(t), window), want, 0)

	untied := New(t, nil)
	want = logits(t, untied.Open(t), window)
	untied.Config = c.Config
	requireClose(t, "two that differ", logits(t, untied.Open(t), window), want, 0)
}

func TestStoredWeightsComputeAsTheirDecodedValues(t *testing.T) {
	source := New(t, Keys{"attention_bias": true}).Open(t)
	for name, m := range map[string]*codec.Model{
		"bf16": Convert(t, source, codec.Dense{DType: tensor.BF16}),
		"f16":  Convert(t, source, codec.Dense{DType: tensor.F16}),
		"nf4":  Convert(t, source, format.NF4{DoubleQuant: true}),
		"fp8":  OpenPath(t, "../testdata/tiny-llama-fp8"),
	} {
		withStored(t, m, func(stored *model.Stored) {
			want := stored.Logits(Must(stored.Variables())(t), tensor.FromSlice(stored.Device, window, 1, len(window)))
			requireClose(t, name, logits(t, m, window), want.Float32s(), 1e-5)
		})
	}
}

// doubled is a computed view of a dense weight, as a merged adapter would be.
type doubled struct{ codec.Storage }

func (d doubled) Decoder(w *codec.Weight) (codec.Decoder, error) {
	decoder, err := d.Storage.Decoder(w)
	return doubledDecoder{decoder}, err
}

type doubledDecoder struct{ codec.Decoder }

func (d doubledDecoder) Decode(k quant.Kernels, dst []float32, first int) {
	d.Decoder.Decode(k, dst, first)
	Weight{Values: dst}.Scale(2)
}

func TestAComputedWeightIsNotRunAsItsStoredBytes(t *testing.T) {
	const name = "model.layers.0.mlp.down_proj.weight"
	c := New(t, nil)
	computed := c.Open(t)
	weight, _ := computed.Weight(name)
	weight.Storage = doubled{weight.Storage}
	c.Weights[name].Scale(2)
	requireClose(t, "logits", logits(t, computed, window), logits(t, c.Open(t), window), 1e-6)
}

func TestWindowsOfABatchAreIndependent(t *testing.T) {
	m, other := New(t, nil).Open(t), Tokens(2, len(window), 40)
	requireClose(t, "logits", logits(t, m, window, other), slices.Concat(logits(t, m, window), logits(t, m, other)), 1e-5)
}

func TestEmbedRefusesUnknownTokens(t *testing.T) {
	withStored(t, New(t, nil).Open(t), func(stored *model.Stored) {
		for _, token := range []int32{-1, 40} {
			if _, err := stored.Embed([]int32{3, token}); !job.IsRefusal(err) {
				t.Errorf("token %d: got %v, want a refusal", token, err)
			}
		}
	})
}

func TestStreamHoldsOneBlockAhead(t *testing.T) {
	const buffersPerBlock = 9
	withStored(t, New(t, Keys{"num_hidden_layers": 4}).Open(t), func(stored *model.Stored) {
		var held []int
		err := model.Stream(t.Context(), stored.Places(), func(model.Place, *model.Block) error {
			held = append(held, stored.Device.LiveBuffers()/buffersPerBlock)
			return nil
		})
		if want := []int{2, 2, 2, 1}; err != nil || !slices.Equal(held, want) {
			t.Errorf("held %v blocks with error %v, want %v", held, err, want)
		}

		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		visits := 0
		err = model.Stream(ctx, stored.Places(), func(model.Place, *model.Block) error { visits++; cancel(); return nil })
		if !errors.Is(err, context.Canceled) || visits != 1 || stored.Device.LiveBuffers() != 0 {
			t.Errorf("cancelled: %d visits, %d buffers left, error %v", visits, stored.Device.LiveBuffers(), err)
		}
	})
}

func TestCheck(t *testing.T) {
	const query = "model.layers.1.self_attn.q_proj"
	for _, test := range []struct {
		name  string
		shape []int // nil removes the tensor
		is    func(error) bool
	}{
		{query + ".weight", nil, job.IsRefusal},
		{model.HeadName, nil, job.IsRefusal},
		{"model.layers.0.mlp.up_proj.weight", []int{32, 48}, job.IsRefusal},
		{model.EmbeddingName, []int{41, 32}, job.IsRefusal},
		{query + ".bias", []int{32}, isUnsupported},
		{"model.layers.0.self_attn.q_norm.weight", []int{8}, isUnsupported},
		{"model.norm.bias", []int{32}, isUnsupported},
		{"lm_head.bias", []int{40}, isUnsupported},
		{"model.layers.0.self_attn.rotary_emb.inv_freq", []int{4}, nil},
		{"model.layers.2.eh_proj.weight", []int{32, 64}, nil},
		{"model.layers.10.input_layernorm.weight", []int{32}, nil},
	} {
		c := New(t, nil)
		if delete(c.Weights, test.name); test.shape != nil {
			c.Weights[test.name] = Hashed(test.name, test.shape...)
		}
		_, err := model.SpecOf(c.Open(t))
		if test.is == nil && err != nil || test.is != nil && (!test.is(err) || !strings.Contains(err.Error(), test.name)) {
			t.Errorf("%s %v: got %v", test.name, test.shape, err)
		}
	}
}

func TestWrapLinearsSeesEveryInputInOrder(t *testing.T) {
	withStored(t, New(t, Keys{"head_dim": 16}).Open(t), func(stored *model.Stored) {
		block := stored.NewBlock(1, Must(stored.Variables())(t))
		var seen []string
		block.WrapLinears(func(linear model.Linear, base model.Layer) model.Layer {
			adapted := model.NewLoRA(stored.Device, rand.New(rand.NewPCG(1, 2)), linear, base, 2)
			return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
				seen = append(seen, linear.Module)
				y := adapted.Forward(x)
				if x.Dim(-1) != linear.Inputs || y.Dim(-1) != linear.Outputs {
					t.Errorf("%+v maps %v to %v", linear, x, y)
				}
				requireClose(t, "an untrained adapter", y.Float32s(), base.Forward(x).Float32s(), 0)
				return y
			})
		})
		block.Forward(Must(stored.Embed(window))(t))
		var want []string
		for _, linear := range stored.Linears()[7:] {
			want = append(want, linear.Module)
		}
		if !slices.Equal(seen, want) {
			t.Errorf("saw %v, want %v", seen, want)
		}
	})
}
