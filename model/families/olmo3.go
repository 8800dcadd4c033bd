package families

import "github.com/requant-project/requant/model/parts"

// olmo3 is OLMo 2 with a sliding window in three layers of four. Only the full layers' RoPE is scaled.
var olmo3 = family{
	defaults: map[string]any{"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		const theta = 500000.0
		require(k, "rope_theta", theta) // transformers 5 gives another value to the full layers only, and 4 to all
		c.Windows = k.slidingWindows(c.Layers, func(layer int) bool { return (layer+1)%4 != 0 })
		ropes := k.ropeByLayerType(theta, theta)
		return c.Assemble(func(layer int) parts.BlockSpec {
			attention := k.normedAttention(c, layer)
			attention.RoPE = ropes.forWindow(attention.Window)
			return olmoBlock(k, c, attention)
		})
	},
}
