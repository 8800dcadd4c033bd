package families

import (
	"cmp"
	"math"
	"slices"

	"github.com/requant-project/requant/model/parts"
)

// phi3 is Phi-3 and Phi-4, which fuse q, k and v into one layer, and gate and up into another.
var phi3 = family{
	defaults: map[string]any{
		"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE, c.Windows = phi3RoPE(k, c.HeadDim), k.uniformWindows(c.Layers, k.windowSize())
		attention, mlp := k.attention(c, 0), k.mlp(c)
		attention.FusedQKV = true
		mlp.Names.Gate, mlp.Names.Up = "gate_up_proj", "gate_up_proj"
		return c.Assemble(func(int) parts.BlockSpec { return c.Block(attention, mlp) })
	},
}

// phi3RoPE reads plain RoPE or longrope, which early checkpoints call su or yarn.
func phi3RoPE(k *keys, headDim int) parts.RoPE {
	object := k.ropeObject()
	kind := cmp.Or(object.Kind, object.OldKind, "default")
	object.Kind = "default"
	rope := k.partialRoPE(object, headDim, 1)
	switch kind {
	case "default":
		return rope
	case "longrope", "su", "yarn":
	default:
		k.unsupported("rope type %q", kind)
	}
	pairs := cmp.Or(rope.Width, headDim) / 2
	for _, divisors := range [][]float64{object.ShortDivisors, object.LongDivisors} {
		if len(divisors) != pairs || slices.ContainsFunc(divisors, func(d float64) bool { return !(d > 0) }) {
			k.refuse("longrope needs %d positive numbers in both short_factor and long_factor", pairs)
		}
	}
	rope.Kind = "longrope"
	rope.Divisors = &parts.FrequencyDivisors{Short: object.ShortDivisors, Long: object.LongDivisors}
	rope.Context = get(k, "original_max_position_embeddings", valueOr(object.OriginalContext, 0))
	rope.Factor = valueOr(object.Factor, get(k, "max_position_embeddings", 0.0)/rope.Context)
	rope.Amplitude = valueOr(object.Amplitude, math.Sqrt(1+math.Log(max(rope.Factor, 1))/math.Log(rope.Context)))
	k.checkScaling(rope)
	return rope
}
