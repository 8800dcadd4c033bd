package model_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

func TestMixtureSettingsAreNeverIgnored(t *testing.T) {
	for _, test := range []struct {
		family, key string
		value       any
		is          func(error) bool
	}{
		{"deepseek_v3", "scoring_func", "softmax", isUnsupported},
		{"deepseek_v3", "topk_method", "greedy", isUnsupported},
		{"deepseek_v3", "moe_layer_freq", 2, isUnsupported},
		{"deepseek_v3", "num_key_value_heads", 2, isUnsupported},
		{"deepseek_v3", "head_dim", 14, isUnsupported},
		{"deepseek_v3", "index_topk", 2048, isUnsupported},
		{"deepseek_v3", "llama_4_scaling", Keys{"beta": 0.1}, isUnsupported},
		{"deepseek_v3", "v_head_dim", 514, isUnsupported},
		{"qwen3_moe", "shared_expert_intermediate_size", 8, isUnsupported},
		{"deepseek_v3", "n_group", 5, job.IsRefusal},
		{"deepseek_v3", "n_group", -1, job.IsRefusal},
		{"deepseek_v3", "topk_group", 0, job.IsRefusal},
		{"deepseek_v3", "num_experts_per_tok", 7, job.IsRefusal},
		{"deepseek_v3", "qk_rope_head_dim", 3, job.IsRefusal},
		{"deepseek_v3", "kv_lora_rank", "wide", job.IsRefusal},
		{"deepseek_v3", "routed_scaling_factor", 0, job.IsRefusal},
		{"qwen3_moe", "decoder_sparse_step", 0, job.IsRefusal},
		{"qwen3_moe", "num_local_experts", 9, job.IsRefusal},
		{"mixtral", "num_experts_per_tok", 5, job.IsRefusal},
	} {
		_, err := model.ParseConfig(Config(t, Mixture(test.family, Keys{test.key: test.value})))
		if !test.is(err) || !strings.Contains(err.Error(), test.key) {
			t.Errorf("%s with %s %v: got %v", test.family, test.key, test.value, err)
		}
	}
	uneven := Keys{"sliding_window": 4, "layer_types": []string{"full_attention", "sliding_attention"}}
	if _, err := model.ParseConfig(Config(t, Mixture("mixtral", uneven))); !isUnsupported(err) {
		t.Errorf("layer_types that transformers ignores: got %v", err)
	}
	if _, err := model.ParseConfig(Config(t, Mixture("mixtral", Keys{"num_local_experts": 1 << 40}))); !job.IsRefusal(err) {
		t.Errorf("a trillion experts: got %v", err)
	}
}

func TestEveryMixtureSettingIsADifference(t *testing.T) {
	base := parse(t, Mixture("deepseek_v3", nil))
	for key, value := range (Keys{
		"q_lora_rank": nil, "kv_lora_rank": 8, "qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 2,
		"rope_interleave":  false,
		"n_routed_experts": 16, "moe_intermediate_size": 4, "n_shared_experts": 2, "num_experts_per_tok": 1, "n_group": 2,
		"topk_group": 1, "norm_topk_prob": false, "routed_scaling_factor": 1, "first_k_dense_replace": 0,
	}) {
		if len(base.Diff(parse(t, Mixture("deepseek_v3", Keys{key: value})))) == 0 {
			t.Errorf("%s %v makes no difference", key, value)
		}
	}
	respelled := parse(t, Mixture("qwen3_moe", Keys{"num_experts": nil, "num_local_experts": 6}))
	if differences := parse(t, Mixture("qwen3_moe", nil)).Diff(respelled); len(differences) > 0 {
		t.Errorf("another spelling differs in %v", differences)
	}
}

func TestFoldingAlongTheMappingsChangesNothing(t *testing.T) {
	for _, keys := range []Keys{
		{"model_type": "qwen2"}, {"num_key_value_heads": 4, "attention_bias": true, "mlp_bias": true},
		{"model_type": "gemma3_text", "head_dim": 8, "num_key_value_heads": 4, "tie_word_embeddings": false},
		Mixture("mixtral", nil), Mixture("qwen3_moe", nil), Mixture("deepseek_v3", nil),
		Mixture("deepseek_v3", Keys{"q_lora_rank": nil}),
	} {
		c, config, random := New(t, keys), parse(t, keys), rand.New(rand.NewPCG(1, 2))
		want, readers := logits(t, c.Open(t), window), 0
		for _, mapping := range slices.Concat(config.Mappings(0), config.Mappings(1)) {
			if readers += len(mapping.Routers) + len(mapping.Consumers); !mapping.Foldable() {
				continue
			}
			var produced []string
			var offset float32
			if mapping.Norm != nil {
				produced, offset = []string{mapping.Norm.Weight}, float32(mapping.Norm.Offset)
			} else {
				produced = []string{mapping.Producer.Module + ".weight", mapping.Producer.Module + ".bias"}
			}
			channels := mapping.Consumers[0].Inputs
			for channel := range channels {
				scale := 0.25 + 3*random.Float32()
				for _, name := range produced {
					values := c.Weights[name].Values
					for i := channel * len(values) / channels; i < (channel+1)*len(values)/channels; i++ {
						values[i] = (values[i]+offset)/scale - offset
					}
				}
				for _, linear := range slices.Concat(mapping.Routers, mapping.Consumers) {
					for row := range linear.Outputs {
						c.Weights[linear.Module+".weight"].Values[row*channels+channel] *= scale
					}
				}
			}
		}
		requireClose(t, config.Family, logits(t, c.Open(t), window), want, 2e-5)
		if matrices := len(slices.DeleteFunc(config.Parameters(), func(p model.Parameter) bool {
			return len(p.Shape) != 2
		})); readers != matrices-2 {
			t.Errorf("%s: the mappings have %d readers, and the blocks %d matrices", config.Family, readers, matrices-2)
		}
	}
}

func TestOnlyExpertsWithTokensAreLoadedAndObserved(t *testing.T) {
	const experts = 64
	withStored(t, New(t, Mixture("qwen3_moe", Keys{"num_experts": experts})).Open(t), func(stored *model.Stored) {
		x, mappings := Must(stored.Embed(window))(t).Variable(), stored.Mappings(0)
		err := model.Stream(t.Context(), stored.Places()[:1], func(_ model.Place, block *model.Block) error {
			rows, loaded := make([]int, len(mappings)), map[string]bool{}
			var held []int
			block.WrapLinears(func(linear model.Linear, layer model.Layer) model.Layer {
				if linear.Role == model.Routed {
					loaded[linear.Module] = true
				}
				return layer
			})
			block.Observe(mappings, func(index int, input *tensor.Tensor) {
				if rows[index] += input.Dim(0); mappings[index].Expert != model.AllTokens {
					held = append(held, stored.Device.LiveBuffers())
				}
			})
			y := block.Forward(x)
			routing := block.Mixture.Routing
			for index, mapping := range mappings {
				want := len(window)
				if mapping.Expert != model.AllTokens {
					want = len(routing.TokensOf(mapping.Expert))
				}
				if rows[index] != want {
					t.Errorf("%s saw %d rows, want %d", mapping.Consumers[0].Module, rows[index], want)
				}
			}
			y.Sum().Backward()
			active := len(routing.Active())
			if active < 8 || len(loaded) != 3*active || len(held) != 2*active {
				t.Errorf("%d active experts: %d projections were loaded, and experts ran %d times", active, len(loaded), len(held))
			}
			for pass := range slices.Chunk(held, active) {
				if slices.Max(pass) > pass[0]+1 { // the result is allocated after the first expert
					t.Errorf("buffers pile up from expert to expert: %v", pass)
				}
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	})
}

func TestCancellingStopsBetweenExperts(t *testing.T) {
	withStored(t, New(t, Mixture("mixtral", nil)).Open(t), func(stored *model.Stored) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		ran := 0
		err := model.Stream(ctx, stored.Places(), func(_ model.Place, block *model.Block) error {
			block.Mixture.EachExpert([]int{0, 1, 2}, func(int, *parts.MLP) { ran++; cancel() })
			return nil
		})
		if !errors.Is(err, context.Canceled) || ran != 1 || stored.Device.LiveBuffers() != 0 {
			t.Errorf("%d experts ran, %d buffers are left, and the error is %v", ran, stored.Device.LiveBuffers(), err)
		}
	})
}

func TestFusedExpertsComputeAlike(t *testing.T) {
	for _, family := range []string{"mixtral", "qwen3_moe", "deepseek_v3"} {
		c := New(t, Mixture(family, nil))
		want := logits(t, c.Open(t), window)
		requireClose(t, family, logits(t, c.Fused(t).Open(t), window), want, 0)
	}
}

func TestCheckOfExperts(t *testing.T) {
	keys := Mixture("qwen3_moe", nil)
	check := func(edit func(weights map[string]Weight), fused bool) error {
		c := New(t, keys)
		if fused {
			c = c.Fused(t)
		}
		edit(c.Weights)
		_, err := model.SpecOf(c.Open(t))
		return err
	}
	const experts = "model.layers.1.mlp.experts."
	if err := check(func(w map[string]Weight) { delete(w, experts+"5.up_proj.weight") }, false); !job.IsRefusal(err) {
		t.Errorf("a missing expert: got %v", err)
	}
	if err := check(func(w map[string]Weight) {
		w[experts+"6.up_proj.weight"] = Hashed("", 12, 32)
	}, false); !isUnsupported(err) {
		t.Errorf("an expert too many: got %v", err)
	}
	if err := check(func(w map[string]Weight) {
		w[experts+"gate_up_proj"] = Hashed("", 6, 32, 24)
	}, true); !job.IsRefusal(err) {
		t.Errorf("swapped axes: got %v", err)
	}
	if err := check(func(w map[string]Weight) { maps.Copy(w, New(t, keys).Weights) }, true); !isUnsupported(err) {
		t.Errorf("experts stored both ways: got %v", err)
	}
}

func TestPackedExpertsComputeAsTheirDecodedValues(t *testing.T) {
	for _, encoding := range []codec.Streamed{format.NF4{}, format.FP8{PerChannel: true}} {
		m := Convert(t, New(t, Mixture("deepseek_v3", nil)).Open(t), encoding)
		withStored(t, m, func(stored *model.Stored) {
			want := stored.Logits(Must(stored.Variables())(t), tensor.FromSlice(stored.Device, window, 1, len(window)))
			requireClose(t, fmt.Sprint(encoding), logits(t, m, window), want.Float32s(), 1e-5)
		})
	}
}

func TestCostFollowsTheActiveExperts(t *testing.T) {
	few, many := parse(t, Mixture("mixtral", nil)), parse(t, Mixture("mixtral", Keys{"num_local_experts": 64}))
	const moreRouterRows, expert = 60 * 32, 3 * 48 * 32
	if got := many.FlopsPerToken(4) - few.FlopsPerToken(4); got != 2*2*moreRouterRows {
		t.Errorf("60 more experts cost %v operations", got)
	}
	if got := few.FlopsPerToken(4) - parse(t,
		Mixture("mixtral", Keys{"num_experts_per_tok": 1})).FlopsPerToken(4); got != 2*2*expert {
		t.Errorf("a second active expert costs %v operations", got)
	}
	if got := many.HeldElements() - few.HeldElements(); got != moreRouterRows {
		t.Errorf("60 more experts hold %v elements", got)
	}
}

func TestExpertsStayOnACardAsFarAsTheyFit(t *testing.T) {
	const experts, expertBytes, batches = 4, 3 * 48 * 32 * 4, 3
	m := New(t, Mixture("mixtral", nil)).Open(t)
	var want []float32
	for resident := range experts + 1 {
		cards, group := Cards(t, 1, int64(3*resident*expertBytes))
		stored := Must(model.Open(group[0], m))(t)
		err := model.Stream(t.Context(), stored.Places()[:1], func(_ model.Place, block *model.Block) error {
			x, before := Must(stored.Embed(Tokens(1, 40, 40)))(t), cards[0].BorrowedBytes
			for range batches {
				got := block.Forward(x).Float32s()
				if want == nil {
					want = got
				}
				requireClose(t, "the output", got, want, 0)
			}
			if uploads := (cards[0].BorrowedBytes - before) / expertBytes; uploads != resident+batches*(experts-resident) {
				t.Errorf("with room for %d experts, %d were uploaded", resident, uploads)
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
}
