package model

// FlopsPerToken counts the operations in one model's matrix products and attention, logits
// included, per token of a window of seqLen tokens. Only the experts that a token goes to count.
func (c *Config) FlopsPerToken(seqLen int) float64 {
	multiplications := float64(c.Vocabulary) * float64(c.Hidden)
	tokens, valueDim := float64(max(seqLen, 1)), c.HeadDim
	if c.Latent != nil {
		valueDim = c.Latent.ValueDim
	}
	for layer, window := range c.Windows {
		resident, expert := c.blockElements(layer)
		if multiplications += resident; c.IsSparse(layer) {
			multiplications += expert * float64(c.Experts.Rule.PerToken)
		}
		reach := tokens
		if window > 0 {
			reach = min(tokens, float64(window))
		}
		meanKeys := reach - reach*(reach-1)/(2*tokens)
		multiplications += meanKeys * float64(c.Heads*(c.HeadDim+valueDim))
	}
	return 2 * multiplications
}

// HeldElements is the most matrix elements that one block holds while it runs:
// all but its routed experts, and two of those.
func (c *Config) HeldElements() int64 {
	var most float64
	for layer := range c.Layers {
		resident, expert := c.blockElements(layer)
		most = max(most, resident+2*expert)
	}
	return int64(most)
}

// ActivationElements is roughly the most floats that a block holds for each token while it runs.
func (c *Config) ActivationElements() int64 {
	widest := max(3*int64(c.Intermediate), 6*int64(c.Heads*c.HeadDim))
	if c.Experts != nil {
		widest = max(widest, 2*int64(c.Experts.Rule.PerToken)*int64(c.Hidden))
	}
	return 6*int64(c.Hidden) + widest
}

// blockElements counts the matrix elements of a block without its routed experts, and of one of those.
func (c *Config) blockElements(layer int) (resident, expert float64) {
	for _, linear := range c.blockLinears(layer) {
		if elements := float64(linear.Outputs) * float64(linear.Inputs); linear.Role == Routed {
			expert += elements / float64(c.Experts.Count)
		} else {
			resident += elements
		}
	}
	return resident, expert
}
