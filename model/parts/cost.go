package parts

// Cost is what a branch takes for each token, beside the products of its linear layers.
type Cost struct {
	Multiplications float64
	// Activations is roughly the most floats that the branch holds while it runs.
	Activations int64
}

func attentionCost(heads, keyDim, valueDim, window, tokens int) Cost {
	reach := float64(tokens)
	if window > 0 {
		reach = float64(min(tokens, window))
	}
	meanKeys := reach - reach*(reach-1)/float64(2*tokens)
	return Cost{Multiplications: meanKeys * float64(heads*(keyDim+valueDim)), Activations: 6 * int64(heads*keyDim)}
}

// FlopsPerToken counts the operations in one model's matrix products and attention, logits
// included, per token of a window of seqLen tokens. Only the experts that a token goes to count.
func (s *Spec) FlopsPerToken(seqLen int) float64 {
	multiplications := float64(s.Vocabulary) * float64(s.Hidden)
	for layer, block := range s.Blocks {
		resident, expert := s.blockElements(layer)
		multiplications += resident
		if mixture := block.mixture(); mixture != nil {
			multiplications += expert * float64(mixture.Rule.PerToken)
		}
		for _, sublayer := range block {
			multiplications += sublayer.Branch.Cost(s.blockPath(layer), max(seqLen, 1)).Multiplications
		}
	}
	return 2 * multiplications
}

// HeldElements is the most matrix elements that one block holds while it runs:
// all but its routed experts, and two of those.
func (s *Spec) HeldElements() int64 {
	var most float64
	for layer := range s.Layers {
		resident, expert := s.blockElements(layer)
		most = max(most, resident+2*expert)
	}
	return int64(most)
}

// ActivationElements is roughly the most floats that a block holds for each token while it runs.
func (s *Spec) ActivationElements() int64 {
	var widest int64
	for layer, block := range s.Blocks {
		for _, sublayer := range block {
			widest = max(widest, sublayer.Branch.Cost(s.blockPath(layer), 1).Activations)
		}
	}
	return 6*int64(s.StateWidth()) + widest
}

// blockElements counts the matrix elements of a block without its routed experts, and of one of those.
func (s *Spec) blockElements(layer int) (resident, expert float64) {
	mixture := s.Blocks[layer].mixture()
	for _, linear := range s.blockLinears(layer) {
		if elements := float64(linear.Outputs) * float64(linear.Inputs); linear.Role == Routed {
			expert += elements / float64(mixture.Count)
		} else {
			resident += elements
		}
	}
	return resident, expert
}
