package target_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
)

// unknownModel is a Llama under another model_type, with more weights.
func unknownModel(t *testing.T, keys modeltest.Keys, more map[string][]int) *codec.Model {
	t.Helper()
	c := modeltest.New(t, modeltest.Keys{"num_hidden_layers": 12})
	c.Config = modeltest.Config(t, keys)
	for name, shape := range more {
		c.Weights[name] = modeltest.Hashed(name, shape...)
	}
	return c.Open(t)
}

func TestTheSkipListHoldsUnderRenaming(t *testing.T) {
	const tower = "audio.layers.3.self_attn.q_proj"
	source := unknownModel(t, modeltest.Keys{"model_type": "wrapper"}, map[string][]int{tower + ".weight": {4, 32}})
	random := rand.New(rand.NewPCG(1, 2))
	for range 5 {
		skip := []string{"audio"}
		for _, module := range []string{"mlp.up_proj", "mlp.down_proj", "self_attn.o_proj", "self_attn.k_proj"} {
			skip = append(skip, fmt.Sprintf("model.layers.%d.%s", random.IntN(12), module))
		}
		got := modeltest.Must(planNF4(source, false, skip...))(t)
		isSkipped := func(module string) bool {
			return slices.ContainsFunc(got.listed, func(entry string) bool { return loaders["transformers"](entry, module) })
		}
		for _, prefix := range []string{"", "model.", "model.language_model.", "language_model.model."} {
			for _, module := range slices.Concat(got.packed, got.dense) {
				renamed := prefix + strings.TrimPrefix(module, "model.")
				if isSkipped(renamed) == slices.Contains(got.packed, module) {
					t.Fatalf("with %v, transformers skips %s: %v", skip, renamed, isSkipped(renamed))
				}
			}
		}
		for _, module := range []string{"model.audio_tower.blocks.3.attention.query", "model.layers.0.mlp.router",
			"classifier"} {
			if !isSkipped(module) {
				t.Fatalf("%s, which is stored under no such name, is not skipped", module)
			}
		}
	}
}

func TestHeadsAndStacksOfExpertsAreListedByName(t *testing.T) {
	source := unknownModel(t, modeltest.Keys{"model_type": "mixture"}, map[string][]int{
		"model.layers.0.mlp.experts.down_proj":                {2, 4, 32},
		"model.layers.1.block_sparse_moe.input_linear.weight": {2, 4, 32},
	})
	got := modeltest.Must(planNF4(source, false, "experts", "input_linear"))(t)
	for _, module := range []string{"score", "model.layers.0.mlp.experts", "model.layers.1.block_sparse_moe.experts"} {
		if !slices.Contains(got.listed, module) {
			t.Errorf("%s is not in %v", module, got.listed)
		}
	}
}

func TestWhatTransformersWouldNotLoadIsRefused(t *testing.T) {
	experts := map[string][]int{"model.layers.0.feed_forward.experts.gate_up_proj": {2, 4, 32}}
	_, err := planNF4(unknownModel(t, modeltest.Keys{"model_type": "llama4_text"}, experts), false)
	requireRefusal(t, err, "llama4_text", "--scales block")
	_, err = planNF4(unknownModel(t, modeltest.Keys{"transformers_weights": "gone.safetensors"}, nil), false)
	requireRefusal(t, err, "gone.safetensors", "delete that key")
}

func TestRepackingRefusesDenseExpertsOfAnUnknownArchitecture(t *testing.T) {
	tensors := codectest.Tensors{
		"model.embed_tokens.weight":                   codectest.Zeros(safetensors.F16, 8, 32),
		"model.layers.0.mlp.experts.0.up_proj.weight": codectest.Zeros(safetensors.F16, 8, 32),
	}
	matrix := codectest.RoundToInt4(codectest.Normals(1, 8*32, 1), 8, 32)
	maps.Copy(tensors, codectest.GEMM.Store(matrix, "model.layers.0.self_attn.o_proj"))
	source := codectest.Open(t, tensors.Write(t, codectest.GEMM.Config(`"model_type": "mixture",`, 32)))
	_, err := plan.New(source, job.Location{}, job.Encoding{To: job.ToAWQ, MaxShardSize: 1 << 30})
	requireRefusal(t, err, "dense experts", "use --to fp8")
}

func TestDenseWeightsOfNF4TakeTheModelsDType(t *testing.T) {
	source := modeltest.New(t, modeltest.Keys{"dtype": "bfloat16"}).Open(t) // stored in F32
	for _, unit := range modeltest.Must(planNF4(source, false))(t).Units {
		for _, entry := range unit.Weights {
			if entry.To != format.NameNF4 && entry.To != "bf16" {
				t.Errorf("%s becomes %s", entry.Name, entry.To)
			}
		}
	}
}
