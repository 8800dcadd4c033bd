package round

import (
	"errors"
	"math"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// ErrNotFinite marks an input whose values, or their squares, are beyond F32.
var ErrNotFinite = errors.New("its input is not finite on the calibration data")

// Input is what is known about the input that some linear layers share.
type Input struct {
	// HeldOut is the held-out tokens, as [tokens, width]. It is nil for an input that saw fewer than MinTokens, on which
	// an output's error is that of the weight itself.
	HeldOut *tensor.Tensor

	dev   *tensor.Device
	width int
	// energy is H's diagonal, and pivots the part of it that error feedback cannot make up
	// for. Like magnitudes, they are [width] and of no particular scale.
	energy, pivots, magnitudes *tensor.Tensor
	// Only one of these two is held. factor is the Cholesky factor of H in act-order.
	hessian, factor *tensor.Tensor
	order           permutation
	// blended is the H of two-sided rounding, and nil without gradients. Its diagonal has yet to gain
	// damping times itself, and floor.
	blended        *tensor.Tensor
	damping, floor float32
}

// Uncalibrated returns an input of which nothing is known, so that all its channels count alike.
func Uncalibrated(dev *tensor.Device, width int) *Input {
	return &Input{dev: dev, width: width, energy: dev.Full(tensor.F32, 1, width)}
}

// Finish turns the statistics into an Input, and frees them. With feedback it factors the Hessian.
func (m *Statistics) Finish(feedback bool, shift DomainShift) (*Input, error) {
	dev := m.hessian.Device()
	defer m.hessian.Free()
	var energy, magnitudes []float32
	var largestHeldOut float64
	heldOut := m.heldOut.take()
	dev.Together(
		func() { energy = diagonalOf(m.hessian) },
		func() { magnitudes = m.readMagnitudes() },
		func() { dev.ForEach(len(m.readers), 0, func(i int) { m.readers[i].readHeldOut() }) },
		func() {
			if heldOut != nil {
				largestHeldOut = largestOf(heldOut)
			}
		})
	largest := slices.Max(energy)
	if isTooLarge(largest) || isTooLarge(float32(largestHeldOut)) {
		return nil, ErrNotFinite
	}
	if m.Tokens < MinTokens || largest < tiny {
		return Uncalibrated(dev, m.width), nil
	}
	in := &Input{HeldOut: heldOut, dev: dev, width: m.width}
	if feedback && m.weighted != nil {
		in.blend(m, energy)
	}
	// A channel that the calibration data left weak or dead may be active on other text, so it still counts.
	floor := shift.floor() * typical(energy)
	for channel := range energy {
		energy[channel] += floor
	}
	in.energy, in.magnitudes = relative(dev, energy, largest), relative(dev, magnitudes, slices.Max(magnitudes))
	if !feedback {
		in.hessian = m.hessian.DivScalar(float64(largest))
		return in, nil
	}
	return in, in.factorize(m.hessian, energy, shift.damping(m.width, m.Tokens), floor)
}

// DomainShift is how far other text may lie from the calibration text, from 0 to 1. Feedback moves error into
// the directions that the calibration text leaves empty, so the larger the shift, the less H is trusted.
type DomainShift float32

// EstimateShift judges by the share of the vocabulary that the windows never use.
func EstimateShift(windows [][]int32, vocabulary int) DomainShift {
	seen := map[int32]bool{}
	for _, window := range windows {
		for _, token := range window {
			seen[token] = true
		}
	}
	return DomainShift(math.Pow(1-float64(len(seen))/float64(vocabulary), 4))
}

// floor is what every channel counts for beyond its own energy, as a share of a typical one's.
func (d DomainShift) floor() float32 { return 0.01 + 0.2*float32(d) }

// isTooLarge reports whether a value is NaN, or leaves no room to add to it.
func isTooLarge(value float32) bool { return !(math.Abs(float64(value)) <= math.MaxFloat32/4) }

// typical is the median of the positive values; there is at least one. A few huge channels would sway a mean.
func typical(values []float32) float32 {
	positive := slices.DeleteFunc(slices.Sorted(slices.Values(values)), func(value float32) bool { return value <= 0 })
	return positive[len(positive)/2]
}

// relative returns the values as positive shares of the largest.
func relative(dev *tensor.Device, values []float32, largest float32) *tensor.Tensor {
	const least = 1e-20
	return tensor.FromSlice(dev, values).DivScalar(float64(largest)).Clamp(least, 1)
}

// damping is the share of its diagonal that is added to H.
func (d DomainShift) damping(width, tokens int) float32 {
	return 0.005 + 2*float32(d) + chanceDamping(width, tokens)
}

// chanceDamping grows as there are fewer tokens for each channel, since more correlations are then chance.
func chanceDamping(width, tokens int) float32 { return 0.5 * float32(width) / float32(tokens) }

// blend sets in.blended to a mix of H and of its twin in which each token counts by its gradient's squared size.
// The twin knows the few tokens that the model depends on most, and too little of the rest. blend frees it.
func (in *Input) blend(m *Statistics, energy []float32) {
	const share, damping, floor = 0.3, 0.07, 0.07
	defer m.weighted.Free()
	weighted := diagonalOf(m.weighted)
	if slices.Max(weighted) < tiny {
		return
	}
	part := m.weighted.MulScalar(share / float64(typical(weighted)))
	m.weighted.Free()
	in.blended = chain(m.hessian.MulScalar((1-share)/float64(typical(energy))), part.Add)
	part.Free()
	in.damping = damping + chanceDamping(m.width, m.Tokens)
	in.floor = floor * typical(diagonalOf(in.blended))
}

// factorize puts the channels in act-order: the strongest are rounded first, while the most others are left to
// make up for them.
func (in *Input) factorize(hessian *tensor.Tensor, energy []float32, damping, floor float32) error {
	in.order = newPermutation(in.dev, ascending(energy))
	ridge := tensor.FromSlice(in.dev, energy).IndexSelect(0, in.order.forward)
	var diagonal []float32
	if in.factor, diagonal = dampedFactor(reorder(hessian, in.order.forward), ridge, damping, floor); in.factor == nil {
		return ErrNotFinite
	}
	pivots := make([]float32, in.width)
	for position, channel := range in.order.channels {
		pivots[channel] = diagonal[position] * diagonal[position]
	}
	in.pivots = relative(in.dev, pivots, slices.Max(pivots))
	return nil
}

// importance is what a squared rounding error costs in each channel.
func (in *Input) importance(feedback bool) *tensor.Tensor {
	if feedback {
		return in.pivots
	}
	return in.energy
}

// feedback is GPTQ. It rounds a transposed weight one input channel at a time, each to the point that best
// makes up for the errors so far. It returns the weight less its rounding. The grid is fixed
// beforehand, so the order of the channels leaves no trace in the layout.
func (in *Input) feedback(transposed *tensor.Tensor, grid *grid) *tensor.Tensor {
	ordered := transposed.IndexSelect(0, in.order.forward)
	step, zero := grid.ofChannels(in.order.forward)
	defer step.Free()
	defer zero.Free()
	round := func(w *tensor.Tensor) *tensor.Tensor { return w.RoundPanel(nil, in.factor, step, zero, grid.Levels) }
	return chain(ordered, round, along(in.order.inverse))
}

// residuals takes the errors that feedback left, and returns how far each rounded value lay from its point.
func (in *Input) residuals(errors *tensor.Tensor) *tensor.Tensor {
	ofOrdered := func(t *tensor.Tensor) *tensor.Tensor { return residualsOf(in.factor, t) }
	return chain(errors.IndexSelect(0, in.order.forward), ofOrdered, along(in.order.inverse))
}

// residualsOf is residuals for errors that are in a factor's order.
func residualsOf(factor, errors *tensor.Tensor) *tensor.Tensor {
	product := factor.MatMul(errors)
	defer product.Free()
	return product.Div(factor.Diagonal().Unsqueeze(1))
}
