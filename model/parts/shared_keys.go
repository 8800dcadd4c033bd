package parts

import "github.com/requant-project/requant/tensor"

// SharedKeys says whether attention hands its keys and values to later blocks, or takes them from an earlier one.
// They are shared as attention reads them: after their norms and RoPE.
type SharedKeys struct {
	Gives bool `key:"num_kv_shared_layers"`
	Takes bool `key:"num_kv_shared_layers"`
	// First is where they lie among the state's shared channels.
	First int `key:"num_kv_shared_layers"`
}

// SharedChannels is the number of channels that the keys and values take in the state.
func (s AttentionSpec) SharedChannels() int { return 2 * s.KVHeads * s.HeadDim }

func (a *Attention) giveKeys(key, value *tensor.Tensor) {
	both := tensor.Cat(2, key, value)
	a.carrier.share(a.Shared.First, both.Reshape(key.Dim(0), key.Dim(1), -1))
}

func (a *Attention) takeKeys() (key, value *tensor.Tensor) {
	both := a.heads(a.carrier.sharedChannels(a.Shared.First, a.SharedChannels())).Chunk(2, 2)
	return both[0], both[1]
}

// UnreadModules lists the modules that would make keys and values in the blocks that take another's.
// Checkpoints may store them, and loaders ignore them.
func (s *Spec) UnreadModules() (modules []string) {
	for layer, block := range s.Blocks {
		for _, sublayer := range block {
			if attention, _ := sublayer.Branch.(AttentionSpec); attention.Shared.Takes {
				prefix := s.blockPath(layer).Child(attention.Module).prefix
				modules = append(modules, prefix+"k_proj", prefix+"v_proj", prefix+"k_norm")
			}
		}
	}
	return modules
}
