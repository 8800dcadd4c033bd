package round

import (
	"math"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// maxFisherOutputs bounds a diagonal block of G, and so G's memory and the cost of using it.
const maxFisherOutputs = 2048

// maxHeldOutGradients bounds the gradients that are held out of G.
const maxHeldOutGradients = 256

// Fisher gathers G = Σ δδᵀ for one linear layer, where δ is the gradient at its output. It keeps only diagonal blocks
// of G, one for each slab of the weight.
type Fisher struct {
	input *Statistics
	// tokens counts the gradients that were observed, of which one in every is held out.
	tokens, every int
	outputs       int
	blocks        []*tensor.Tensor
	// heldOut has the held-out gradients, and heldOutInputs their tokens' inputs, each times its gradient's size.
	// Both wait in a log until readHeldOut.
	heldOut, heldOutInputs []float32
	gradientLog, inputLog  rowLog
}

// fisherSlab cuts a layer's outputs into even slabs, and returns the outputs in one.
func fisherSlab(outputs int) int {
	const multiple = 16
	slabs := (outputs + maxFisherOutputs - 1) / maxFisherOutputs
	return min(outputs, (outputs+slabs*multiple-1)/(slabs*multiple)*multiple)
}

// FisherBytes is the memory of a layer's G.
func FisherBytes(outputs int) int64 { return 4 * int64(outputs) * int64(fisherSlab(outputs)) }

// NewFisher takes the statistics of the layer's input, and the expected number of gradients.
func NewFisher(input *Statistics, outputs, tokens int) *Fisher {
	dev := input.hessian.Device()
	if input.weighted == nil {
		input.weighted = dev.Zeros(tensor.F32, input.width, input.width)
	}
	f := &Fisher{input: input, outputs: outputs, every: max(heldOutEvery, tokens/maxHeldOutGradients)}
	for first := 0; first < outputs; first += fisherSlab(outputs) {
		size := min(fisherSlab(outputs), outputs-first)
		f.blocks = append(f.blocks, dev.Zeros(tensor.F32, size, size))
	}
	input.readers = append(input.readers, f)
	return f
}

// Observe adds the layer's input x [tokens, inputs] and the gradient [tokens, outputs] at its output.
// It holds out the first tokens. A window's first is an attention sink, on which all the others depend.
func (f *Fisher) Observe(x, gradient *tensor.Tensor) {
	f.tokens += x.Dim(0)
	held := min(f.tokens/f.every, maxHeldOutGradients) - f.gradientLog.count
	kept := x.Dim(0) - held
	squares := gradient.Mul(gradient)
	weighted := x.Mul(squares.Sum(1).Sqrt().Unsqueeze(1))
	defer weighted.Free()
	squares.Free()
	if held > 0 {
		f.gradientLog.add(gradient.Narrow(0, 0, held).Copy(), f.blocks[0])
		f.inputLog.add(weighted.Narrow(0, 0, held).Copy(), f.blocks[0])
	}
	if kept == 0 {
		return
	}
	x.Device().ForEach(len(f.blocks), 2*kept*fisherSlab(f.outputs), func(i int) {
		f.blocks[i].AddGram(gradient.Narrow(0, held, kept).Narrow(1, i*fisherSlab(f.outputs), f.blocks[i].Dim(0)))
	})
	f.input.weighted.AddGram(weighted.Narrow(0, held, kept))
}

// readHeldOut moves the logs to the host, where they outlive the sums.
func (f *Fisher) readHeldOut() {
	f.input.hessian.Device().Together(
		func() { f.heldOut = append(f.heldOut, f.gradientLog.read()...) },
		func() { f.heldOutInputs = append(f.heldOutInputs, f.inputLog.read()...) })
}

func diagonalOf(matrix *tensor.Tensor) []float32 {
	diagonal := matrix.Diagonal()
	defer diagonal.Free()
	return diagonal.Float32s()
}

// HasFiniteGradients reports whether all that the input's readers have observed is finite. m may be nil.
func (m *Statistics) HasFiniteGradients() bool {
	if m == nil || m.weighted == nil {
		return true
	}
	dev, sums := m.weighted.Device(), []*tensor.Tensor{m.weighted}
	dev.ForEach(len(m.readers), 0, func(i int) { m.readers[i].readHeldOut() })
	var values [][]float32
	for _, f := range m.readers {
		sums, values = append(sums, f.blocks...), append(values, f.heldOut, f.heldOutInputs)
	}
	values = append(values, tensor.Map(dev, len(sums), 0, func(i int) []float32 { return diagonalOf(sums[i]) })...)
	return !slices.ContainsFunc(values, func(some []float32) bool { return slices.ContainsFunc(some, isTooLarge) })
}

// DropGradients frees what the backward pass has gathered, so that the input is rounded without it. m may be nil.
func (m *Statistics) DropGradients() {
	if m == nil {
		return
	}
	for _, f := range m.readers {
		for _, block := range f.blocks {
			block.Free()
		}
		f.gradientLog.free()
		f.inputLog.free()
		f.blocks, f.heldOut, f.heldOutInputs = nil, nil, nil
	}
	m.weighted.Free()
	m.weighted, m.readers = nil, nil
}

// isUsable reports whether enough gradients were seen to learn from, and to check the result on. f may be nil.
func (f *Fisher) isUsable() bool {
	isNonzero := func(value float32) bool { return value != 0 }
	return f != nil && f.tokens >= MinTokens && slices.ContainsFunc(f.heldOut, isNonzero)
}

// heldOutPair returns the held-out inputs and gradients, a token to a row. They are scaled so that an average token
// has a weight of 1, and an average output's squares add up to 1.
func (f *Fisher) heldOutPair(dev *tensor.Device) (inputs, gradients *tensor.Tensor) {
	tokens := len(f.heldOut) / f.outputs
	inputs = tensor.FromSlice(dev, f.heldOutInputs, tokens, f.input.width)
	gradients = tensor.FromSlice(dev, f.heldOut, tokens, f.outputs)
	total := sumOfSquares(gradients)
	return inputs.DivScalar(math.Sqrt(total / float64(tokens))), gradients.DivScalar(math.Sqrt(total / float64(f.outputs)))
}

// outputOrder returns the Cholesky factor of the G of the slab that starts at an output, with its outputs sorted
// by what their errors cost. factor is nil if G is of no use.
func (f *Fisher) outputOrder(first int) (factor *tensor.Tensor, order permutation) {
	block := f.blocks[first/fisherSlab(f.outputs)]
	energy := diagonalOf(block)
	order = newPermutation(block.Device(), ascending(energy))
	if slices.Max(energy) < tiny {
		return nil, order
	}
	// A few tokens make most of G, so it is trusted far less than H.
	damping, floor := 0.4+2*chanceDamping(len(energy), f.tokens), 0.5*typical(energy)
	ridge := tensor.FromSlice(block.Device(), energy).IndexSelect(0, order.forward)
	factor, _ = dampedFactor(reorder(block.Copy(), order.forward), ridge, damping, floor)
	return factor, order
}
