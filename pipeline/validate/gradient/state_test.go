package gradient

import (
	"strings"
	"testing"

	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
)

func TestAStateWithSharedKeysAndIDsPasses(t *testing.T) {
	for _, keys := range []Keys{nil, {"global_head_dim": 512}, {"enable_moe_block": false, "attention_k_eq_v": false}} {
		source := New(t, Gemma4(keys)).Open(t)
		for seed := range uint64(3) {
			if result := check(t, source, packed(t, source), Tokens(seed, 24, 40), seed); !result.Passed {
				t.Errorf("%v, seed %d: got %+v", keys, seed, result)
			}
		}
	}
}

func TestFaultsOnTheWayThroughSharedKeysAreCaught(t *testing.T) {
	m, window := packed(t, New(t, Gemma4(nil)).Open(t)), Tokens(1, 16, 40)
	for want, module := range map[string]string{
		"block 0, attention":       "0.self_attn.k_proj",
		"block 1, per-layer input": "1.per_layer_input_gate",
		"block 1, MLP":             "1.experts.",
	} {
		result := checkWithFault(t, m, window, func(_ int, block *model.Block) {
			block.WrapLinears(func(linear model.Linear, base model.Layer) model.Layer {
				if strings.Contains(linear.Module, module) {
					scaled(&base, 0.9)
				}
				return base
			})
		})
		if result.Passed || !strings.HasPrefix(result.Reason, want) {
			t.Errorf("a fault in %s: got %+v", module, result)
		}
	}

	// Only a move of the shared channels shows a fault in the gradient that a block hands back for them.
	result := checkWithFault(t, m, window, func(layer int, block *model.Block) {
		if attention := attentionOf(block); layer == 1 {
			scaled(&attention.Output, 0.5)
			scaled(&attention.Query, 2)
		}
	})
	if result.Passed || !strings.HasPrefix(result.Reason, "block 1, attention") {
		t.Errorf("a fault in the shared keys alone: got %+v", result)
	}
}
