package round

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// ErrNotFinite marks an input whose values, or their squares, are beyond F32.
var ErrNotFinite = errors.New("its input is not finite on the calibration data")

// Input is what is known about the input that some linear layers share.
type Input struct {
	// HeldOut is empty for an input that saw fewer than MinTokens.
	HeldOut HeldOut

	dev   *tensor.Device
	width int
	// energy is H's diagonal, and pivots the part of it that error feedback cannot make up
	// for. Like magnitudes, they are [width] and of no particular scale.
	energy, pivots, magnitudes *tensor.Tensor
	// Only one of these two is held. factor is the Cholesky factor of H in act-order.
	hessian, factor *tensor.Tensor
	// order lists the channels in act-order, from the last to be rounded to the first. inverse undoes it.
	order, inverse *tensor.Tensor
}

// Uncalibrated returns an input of which nothing is known, so that all its channels count alike.
func Uncalibrated(dev *tensor.Device, width int) *Input {
	return &Input{dev: dev, width: width, energy: dev.Full(tensor.F32, 1, width)}
}

// Finish turns the statistics into an Input, and frees them. With feedback it factors the Hessian.
func (m *Statistics) Finish(feedback bool, shift DomainShift) (*Input, error) {
	dev := m.hessian.Device()
	defer m.hessian.Free()
	diagonal := m.hessian.Diagonal()
	energy := diagonal.Float32s()
	diagonal.Free()
	largest := slices.Max(energy)
	if !(largest <= math.MaxFloat32/4) || slices.ContainsFunc(m.heldOut, isNotFinite) {
		return nil, ErrNotFinite
	}
	if m.Tokens < MinTokens || largest < tiny {
		return Uncalibrated(dev, m.width), nil
	}
	// A channel that the calibration data left weak or dead may be active on other text, so it still counts.
	floor := shift.floor() * typical(energy)
	for channel := range energy {
		energy[channel] += floor
	}
	magnitudes := make([]float32, m.width)
	for channel, sum := range m.magnitudes {
		magnitudes[channel] = float32(sum)
	}
	in := &Input{
		HeldOut: m.heldOut, dev: dev, width: m.width,
		energy: relative(dev, energy, largest), magnitudes: relative(dev, magnitudes, slices.Max(magnitudes)),
	}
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

func isNotFinite(value float32) bool { return value-value != 0 }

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

// damping is the share of its diagonal that is added to H. The fewer tokens there are for
// each channel, the more of H's correlations are chance.
func (d DomainShift) damping(width, tokens int) float32 {
	return 0.005 + 2*float32(d) + 0.5*float32(width)/float32(tokens)
}

// factorize puts the channels in act-order: the strongest are rounded first, while the most others are left to
// make up for them. A Hessian that floating-point errors have left indefinite gets more damping.
func (in *Input) factorize(hessian *tensor.Tensor, energy []float32, damping, floor float32) error {
	order, inverse := make([]int32, in.width), make([]int32, in.width)
	for channel := range order {
		order[channel] = int32(channel)
	}
	slices.SortStableFunc(order, func(a, b int32) int { return cmp.Compare(energy[a], energy[b]) })
	for position, channel := range order {
		inverse[channel] = int32(position)
	}
	in.order, in.inverse = tensor.FromSlice(in.dev, order), tensor.FromSlice(in.dev, inverse)
	ordered := reorder(hessian, in.order)
	defer ordered.Free()
	ridge := tensor.FromSlice(in.dev, energy).IndexSelect(0, in.order)
	for _, multiple := range []float32{1, 30, 1000} {
		factor := ordered.Cholesky(ridge.Affine(float64(multiple*damping), float64(floor)))
		diagonal := factor.Diagonal()
		pivots := diagonal.Mul(diagonal).IndexSelect(0, in.inverse).Float32s()
		diagonal.Free()
		if !slices.ContainsFunc(pivots, isNotFinite) {
			in.factor, in.pivots = factor, relative(in.dev, pivots, slices.Max(pivots))
			return nil
		}
		factor.Free()
	}
	return ErrNotFinite
}

// reorder permutes both axes of a symmetric matrix, which it frees. It moves whole rows,
// and never holds more than two copies.
func reorder(symmetric, order *tensor.Tensor) *tensor.Tensor {
	rows := symmetric.IndexSelect(0, order)
	symmetric.Free()
	turned := rows.Transpose(0, 1)
	columns := turned.Copy()
	turned.Free()
	rows.Free()
	defer columns.Free()
	return columns.IndexSelect(0, order)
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
	roundPanel := func(first int, block, carried *tensor.Tensor) *tensor.Tensor {
		channels := in.order.Narrow(0, first, block.Dim(0))
		return grid.roundPanel(channels, transposed.IndexSelect(0, channels), carried, block)
	}
	errors := in.factor.BackSubstitute(transposed.Dim(1), roundPanel)
	defer errors.Free()
	return errors.IndexSelect(0, in.inverse)
}

// residuals takes the errors that feedback left, and returns how far each rounded value lay from its point.
func (in *Input) residuals(errors *tensor.Tensor) *tensor.Tensor {
	diagonal := in.factor.Diagonal().Unsqueeze(1)
	return chain(errors.IndexSelect(0, in.order), in.factor.MatMul,
		func(t *tensor.Tensor) *tensor.Tensor { return t.Div(diagonal) },
		func(t *tensor.Tensor) *tensor.Tensor { return t.IndexSelect(0, in.inverse) })
}
