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

import "github.com/requant-project/requant/tensor"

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
	// magnitudes has a row of sums for each batch.
	magnitudes, heldOut rowLog
	// readers gather the gradients of the layers that read the input. They add its tokens to weighted, each
	// times its gradient's size.
	readers  []*Fisher
	weighted *tensor.Tensor
}

// NewStatistics takes the expected number of tokens, so that it can spread the held-out ones over them.
func NewStatistics(dev *tensor.Device, width, tokens int) *Statistics {
	return &Statistics{
		width: width, every: max(heldOutEvery, tokens/maxHeldOut),
		hessian: dev.Zeros(tensor.F32, width, width),
	}
}

// Observe adds the tokens of x [tokens, width]. It holds out the last ones, since a run of
// text has less in common with the rest than scattered tokens have.
func (m *Statistics) Observe(x *tensor.Tensor) {
	m.Tokens += x.Dim(0)
	held := min(m.Tokens/m.every, maxHeldOut) - m.heldOut.count
	kept := x.Dim(0) - held
	if held > 0 {
		m.heldOut.add(x.Narrow(0, kept, held).Copy(), m.hessian)
	}
	if kept == 0 {
		return
	}
	x = x.Narrow(0, 0, kept)
	m.hessian.AddGram(x)
	sizes := x.Slice(0, 0, kept, magnitudeEvery).Abs()
	defer sizes.Free()
	m.magnitudes.add(sizes.Sum(0).Unsqueeze(0), m.hessian)
}

// readMagnitudes adds up each channel's magnitudes over the batches.
func (m *Statistics) readMagnitudes() []float32 {
	sums := make([]float64, m.width)
	for i, sum := range m.magnitudes.read() {
		sums[i%m.width] += float64(sum)
	}
	magnitudes := make([]float32, m.width)
	for channel, sum := range sums {
		magnitudes[channel] = float32(sum)
	}
	return magnitudes
}

// meter gives the squared size of the outputs of a transposed slab, from its first output on, on held-out tokens.
type meter func(first int, transposed *tensor.Tensor) float64

// meter takes an Input's HeldOut tokens. It weighs the outputs by the weight's held-out gradients, if it has any, and
// adds their tokens to the others.
func (w Weight) meter(tokens *tensor.Tensor) meter {
	if tokens == nil {
		return func(_ int, transposed *tensor.Tensor) float64 { return sumOfSquares(transposed) }
	}
	if !w.Fisher.isUsable() {
		return func(_ int, transposed *tensor.Tensor) float64 { return sumOfSquares(tokens.MatMul(transposed)) }
	}
	// An output that the gradients miss still counts for this share of an average one.
	const leastShare = 0.1
	weighted, gradients := w.Fisher.heldOutPair(tokens.Device())
	tokens = tensor.Cat(0, tokens, weighted)
	return func(first int, transposed *tensor.Tensor) float64 {
		outputs := tokens.MatMul(transposed)
		sums := sumsOfSquares(outputs.Linear(gradients.Narrow(1, first, outputs.Dim(1))), outputs)
		return sums[0] + leastShare*sums[1]
	}
}

// Free gives the memory of the sums back early. m may be nil.
func (m *Statistics) Free() {
	if m != nil {
		m.DropGradients()
		m.magnitudes.free()
		m.heldOut.free()
		m.hessian.Free()
	}
}
