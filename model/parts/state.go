package parts

import "github.com/requant-project/requant/tensor"

// The state is what passes from block to block: one tensor [batch, tokens, StateWidth]. In most models it is the
// hidden state and nothing else. Others carry more channels after that:
//
//	hidden state | keys and values that later blocks share | the token's id, for per-layer inputs
//
// So code that stores, batches or differentiates states need not know what they hold.

// A token's id is written in three digits of base 256, because states are stored in BF16, which holds those exactly.
const idDigits, idBase = 3, 256

// StateWidth is the number of channels that pass from block to block.
func (s *Spec) StateWidth() int {
	if s.PerLayerInputs == nil {
		return s.Hidden + s.SharedChannels
	}
	return s.Hidden + s.SharedChannels + idDigits
}

// HiddenState returns the channels of a state on which errors and losses are taken. It may return state itself.
func (s *Spec) HiddenState(state *tensor.Tensor) *tensor.Tensor {
	if s.StateWidth() == s.Hidden {
		return state
	}
	return state.Narrow(-1, 0, s.Hidden)
}

// FirstState makes the first block's input of I32 ids [batch, tokens] and their rows of the embedding table.
// It may return rows itself.
func (s *Spec) FirstState(ids, rows *tensor.Tensor) *tensor.Tensor {
	state := s.ScaleEmbeddings(rows)
	if s.SharedChannels > 0 {
		state = state.Pad(-1, 0, s.SharedChannels)
	}
	if s.PerLayerInputs == nil {
		return state
	}
	var digits []float32
	for _, id := range ids.Int32s() {
		for range idDigits {
			digits = append(digits, float32(id%idBase))
			id /= idBase
		}
	}
	written := tensor.FromSlice(state.Device(), digits, ids.Dim(0), ids.Dim(1), idDigits)
	return tensor.Cat(-1, state, written.Cast(state.DType()))
}

// carrier gives a block's branches, whose input is only the hidden state, the other channels of the state.
// It holds those while a sublayer runs.
type carrier struct {
	spec  *Spec
	state *tensor.Tensor
	// shared, unless nil, is what the sublayer adds to the shared channels.
	shared *tensor.Tensor
}

// newCarrier returns nil for a model whose state has no other channels.
func newCarrier(spec *Spec) *carrier {
	if spec.StateWidth() == spec.Hidden {
		return nil
	}
	return &carrier{spec: spec}
}

// open begins a sublayer, and returns its hidden state.
func (c *carrier) open(state *tensor.Tensor) *tensor.Tensor {
	if c == nil {
		return state
	}
	c.state, c.shared = state, nil
	return c.spec.HiddenState(state)
}

// widen ends a sublayer. It turns the change to the hidden state into the change to the whole state.
func (c *carrier) widen(update *tensor.Tensor) *tensor.Tensor {
	if c == nil {
		return update
	}
	if c.shared != nil {
		update = tensor.Cat(-1, update, c.shared)
	}
	if rest := c.spec.StateWidth() - update.Dim(-1); rest > 0 {
		return update.Pad(-1, 0, rest)
	}
	return update
}

// share fills the shared channels from first on, which are zero until then.
func (c *carrier) share(first int, values *tensor.Tensor) { c.shared = values.Pad(-1, first, 0) }

// sharedChannels returns what an earlier block has shared.
func (c *carrier) sharedChannels(first, count int) *tensor.Tensor {
	return c.state.Narrow(-1, c.spec.Hidden+first, count)
}

// ids returns the id of each token, window after window.
func (c *carrier) ids() []int32 {
	digits := c.state.Narrow(-1, c.spec.StateWidth()-idDigits, idDigits).Float32s()
	ids := make([]int32, len(digits)/idDigits)
	for token := range ids {
		for place := idDigits - 1; place >= 0; place-- {
			ids[token] = ids[token]*idBase + int32(digits[token*idDigits+place])
		}
	}
	return ids
}
