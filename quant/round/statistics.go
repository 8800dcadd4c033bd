// Package round chooses the 4-bit codes of linear layers from the Hessians of their inputs.
//
// With H = XᵀX, the output error of a change Δ to a weight is tr(Δ H Δᵀ), whatever the number of tokens. Three
// stages lower it: AWQ's scales on the input channels, a search of each group's clipping range, and GPTQ's
// error feedback. Each is kept only if it also helps on tokens that were held out of H.
//
// The grid is evenly spaced, as for integers, or a codebook, as in NF4. A group's scale is called its step, to tell it
// from AWQ's scales. Inside the package a weight lies transposed, as [inputs, outputs], and is rounded in slabs of some
// outputs. Everything makes tensors, and so belongs inside a Device.Scope.
package round

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

const (
	// At most one token in heldOutEvery is held out, and at most maxHeldOut in all.
	heldOutEvery = 16
	maxHeldOut   = 512
	// One token in magnitudeEvery is enough for the mean magnitudes.
	magnitudeEvery = 7
	// MinTokens is the fewest tokens that say more about an input than assuming nothing does.
	MinTokens = 64
)

// Statistics gathers the Hessian and the mean magnitudes of one input.
type Statistics struct {
	// Tokens counts the rows that were observed, held out or not.
	Tokens int

	width, every int
	hessian      *tensor.Tensor
	magnitudes   []float64
	heldOut      []float32
	// readers gather the gradients of the layers that read the input. They add its tokens to weighted, each
	// times its gradient's size.
	readers  []*Fisher
	weighted *tensor.Tensor
}

// NewStatistics takes the expected number of tokens, so that it can spread the held-out ones over them.
func NewStatistics(dev *tensor.Device, width, tokens int) *Statistics {
	return &Statistics{
		width: width, every: max(heldOutEvery, tokens/maxHeldOut),
		hessian: dev.Zeros(tensor.F32, width, width), magnitudes: make([]float64, width),
	}
}

// Observe adds the tokens of x [tokens, width]. It holds out the last ones, since a run of
// text has less in common with the rest than scattered tokens have.
func (m *Statistics) Observe(x *tensor.Tensor) {
	m.Tokens += x.Dim(0)
	held := min(m.Tokens/m.every, maxHeldOut) - len(m.heldOut)/m.width
	kept := x.Dim(0) - held
	if held > 0 {
		m.heldOut = append(m.heldOut, x.Narrow(0, kept, held).Float32s()...)
	}
	if kept == 0 {
		return
	}
	x = x.Narrow(0, 0, kept)
	m.hessian.AddGram(x)
	sizes := x.Slice(0, 0, kept, magnitudeEvery).Abs()
	defer sizes.Free()
	for channel, sum := range sizes.Sum(0).Float32s() {
		m.magnitudes[channel] += float64(sum)
	}
}

// HeldOut is the held-out tokens of an input, as [tokens, width]. An empty one stands for an input
// of which nothing is known, on which an output's error is that of the weight itself.
type HeldOut []float32

// meter gives the squared size of the outputs of a transposed slab, from its first output on, on held-out tokens.
type meter func(first int, transposed *tensor.Tensor) float64

// meter weighs the outputs by the weight's held-out gradients, if it has any, and adds their tokens to the others.
func (w Weight) meter(dev *tensor.Device, heldOut HeldOut) meter {
	if len(heldOut) == 0 {
		return func(_ int, transposed *tensor.Tensor) float64 { return sumOfSquares(transposed) }
	}
	tokens := tensor.FromSlice(dev, heldOut, len(heldOut)/w.Inputs, w.Inputs)
	if !w.Fisher.isUsable() {
		return func(_ int, transposed *tensor.Tensor) float64 { return sumOfSquares(tokens.MatMul(transposed)) }
	}
	// An output that the gradients miss still counts for this share of an average one.
	const leastShare = 0.1
	weighted, gradients := w.Fisher.heldOutPair(dev)
	tokens = tensor.Cat(0, tokens, weighted)
	return func(first int, transposed *tensor.Tensor) float64 {
		outputs := tokens.MatMul(transposed)
		weighed := outputs.Linear(gradients.Narrow(1, first, outputs.Dim(1)))
		return sumOfSquares(weighed) + leastShare*sumOfSquares(outputs)
	}
}

// sumOfSquares first brings t to unit size, so that neither huge nor tiny values leave F32's range.
func sumOfSquares(t *tensor.Tensor) float64 {
	largest := largestOf(t)
	if !(largest > tiny) {
		return largest * largest
	}
	unit := t.DivScalar(largest)
	defer unit.Free()
	squares := unit.Mul(unit)
	defer squares.Free()
	return squares.Sum().Item() * largest * largest
}

// tiny is a positive number whose reciprocal is well within F32.
const tiny = 1e-30

// largestOf is the greatest magnitude in t, or NaN if t holds one.
func largestOf(t *tensor.Tensor) float64 { return math.Max(t.Max().Item(), -t.Min().Item()) }

// Free gives the memory of the sums back early. m may be nil.
func (m *Statistics) Free() {
	if m != nil {
		m.DropGradients()
		m.hessian.Free()
	}
}
