package gradient

import (
	"strings"
	"testing"

	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
)

func TestMixturesPassEvenWhereRoutingIsNearlyTied(t *testing.T) {
	for _, family := range []string{"mixtral", "qwen3_moe", "deepseek_v3"} {
		c := New(t, Mixture(family, nil))
		for name, weight := range c.Weights {
			// Experts then differ so little in their scores that any nudge would reorder them.
			if width := len(weight.Values) / weight.Shape[0]; strings.HasSuffix(name, ".gate.weight") {
				for i := width; i < len(weight.Values); i++ {
					weight.Values[i] = weight.Values[i%width] + 1e-7*weight.Values[i]
				}
			}
		}
		for _, c := range []Checkpoint{New(t, Mixture(family, nil)), c} {
			source := c.Open(t)
			for seed := range uint64(3) {
				result := check(t, source, packed(t, source), Tokens(seed, 24, 40), seed)
				if losses := result.AdapterLoss; !result.Passed || !(losses[len(losses)-1] < losses[0]) {
					t.Errorf("%s, seed %d: got %+v", family, seed, result)
				}
			}
		}
	}
}

func TestFaultsInAMixtureAreCaught(t *testing.T) {
	m := packed(t, New(t, Mixture("deepseek_v3", nil)).Open(t))
	for module, sublayer := range map[string]string{
		"mlp.gate": "MLP", "mlp.experts.": "MLP", "shared_experts.up_proj": "MLP", "kv_b_proj": "attention",
		"q_a_proj": "attention",
	} {
		result := checkWithFault(t, m, Tokens(1, 16, 40), func(layer int, block *model.Block) {
			block.WrapLinears(func(linear model.Linear, base model.Layer) model.Layer {
				if layer == 1 && strings.Contains(linear.Module, module) {
					scaled(&base, 0.9)
				}
				return base
			})
		})
		if result.Passed || !strings.HasPrefix(result.Reason, "block 1, "+sublayer) {
			t.Errorf("a fault in %s: got %+v", module, result)
		}
	}
}
