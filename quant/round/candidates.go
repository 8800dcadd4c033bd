package round

import "github.com/requant-project/requant/tensor"

// candidates returns the grids that RoundGroups tries on groups [groups, GroupSize, outputs], as steps and zeros of
// [groups, outputs, candidates]. Some are wider than the group's range: which grid does best is partly chance.
// g.divisors must be [outputs, 1].
func (g *grid) candidates(groups *tensor.Tensor) (step, zero *tensor.Tensor) {
	dev := groups.Device()
	origin := dev.Zeros(tensor.F32)
	low, high := groups.Min(1).Unsqueeze(2).Minimum(origin), groups.Max(1).Unsqueeze(2).Maximum(origin)
	plain, _ := g.spanning(low, high)
	spread := func(least, most float64, count int) *tensor.Tensor {
		factors := make([]float32, count)
		for i := range factors {
			factors[i] = float32(least + (most-least)*float64(i)/float64(count-1))
		}
		return g.storable(plain.Mul(tensor.FromSlice(dev, factors)))
	}
	const count = tensor.CandidateMultiple // twice as many gain nothing
	switch {
	case g.Levels != nil:
		step = spread(0.75, 1.3, count)
		return step, step.Affine(0, 0)
	case g.Symmetric:
		step = spread(0.7, 1.15, count)
		return step, step.Affine(0, middleCode)
	}
	step = spread(0.8, 1.15, count/2)
	below := centringZero(low, high, step)
	return tensor.Cat(2, step, step), tensor.Cat(2, below, below.AddScalar(1))
}

// centringZero returns the lower of the two zeros that come nearest to centring a range.
func centringZero(low, high, step *tensor.Tensor) *tensor.Tensor {
	return low.Add(high).Div(step).Affine(-0.5, middleCode-1).Round().Clamp(0, tensor.GridTop-1)
}
