package families

import "github.com/requant-project/requant/model/parts"

// qwen3Next is Qwen3.5's forerunner. It fuses DeltaNet's projections, and may leave some layers without experts.
var qwen3Next = family{
	defaults: qwen35Defaults(map[string]any{
		"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
		"num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10,
	}),
	fusedExperts: &parts.UsualMLPNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		mixerOf, mlpOf := qwen35Mixers(k, c, true), qwenMLPs(k, c, qwen35Mixture(k, c))
		return c.Assemble(func(layer int) parts.BlockSpec { return c.Block(mixerOf(layer), mlpOf(layer)) })
	},
}
