package tune

import (
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// Matrix is a quantized linear layer. Training starts from its Unrounded values, and uses them up.
type Matrix struct {
	round.Format
	round.Codes
	// Decoded is the dtype that loaders round the weights to.
	Decoded tensor.DType
}

// trainedMatrix is the layer that computes with a Matrix under training. Its tensors are [outputs, groups, GroupSize or 1].
type trainedMatrix struct {
	*Matrix
	run *training
	// unrounded and growth, the logarithm of a step over its start, are the variables.
	unrounded, growth *tensor.Tensor
	start, zero, bias *tensor.Tensor
}

func newTrainedMatrix(run *training, matrix *Matrix, linear model.Linear, calibrated model.Layer) *trainedMatrix {
	dev, groups := run.dev, linear.Inputs/matrix.GroupSize
	zeros := make([]float32, len(matrix.Zeros))
	for i, zero := range matrix.Zeros {
		zeros[i] = float32(zero)
	}
	m := &trainedMatrix{
		Matrix: matrix, run: run,
		unrounded: run.variable(tensor.FromSlice(dev, matrix.Unrounded, linear.Outputs, groups, matrix.GroupSize), matrix.Spacing()),
		growth:    run.variable(dev.Zeros(tensor.F32, linear.Outputs, groups, 1), growthRate),
		start:     tensor.FromSlice(dev, matrix.Stored(matrix.Steps), linear.Outputs, groups, 1),
		zero:      tensor.FromSlice(dev, zeros, linear.Outputs, groups, 1),
	}
	if linear.Bias {
		m.bias = calibrated.Forward(dev.Zeros(tensor.F32, 1, linear.Inputs))
	}
	matrix.Unrounded, run.keepers = nil, append(run.keepers, m.keep)
	return m
}

func (m *trainedMatrix) steps() *tensor.Tensor { return m.start.Mul(m.growth.Exp()) }

// levels counts the steps from zero to each weight.
func (m *trainedMatrix) levels() *tensor.Tensor {
	snapped := m.unrounded.Detach().Snap(m.Levels)
	if m.Levels != nil {
		return snapped
	}
	defer snapped.Free()
	return snapped.Sub(m.zero)
}

// Forward implements model.Layer.
func (m *trainedMatrix) Forward(x *tensor.Tensor) *tensor.Tensor {
	steps, dtype := m.steps(), tensor.BF16
	if m.run.asStored {
		steps, dtype = tensor.FromSlice(m.run.dev, m.Stored(m.RoundSteps(steps).Float32s()), steps.Shape()...), m.Decoded
	}
	y := tensor.Apply("LinearRounded", []*tensor.Tensor{x, m.unrounded, steps}, func(tape *tensor.Tape) (*tensor.Tensor, tensor.Rule) {
		outputs, inputs := steps.Dim(0), x.Dim(-1)
		weight := m.levels().Mul(steps).Cast(dtype).Reshape(outputs, inputs)
		savedWeight, savedInput := tape.Save(weight), tape.Save(x)
		return x.Linear(weight), func(grad *tensor.Tensor) []*tensor.Tensor {
			rows := savedInput.Reshape(-1, inputs).Cast(tensor.BF16)
			ofWeight := grad.Reshape(-1, outputs).Transpose(0, 1).MatMul(rows).Reshape(m.unrounded.Shape()...)
			// Rounding passes the gradient straight through. Adam would only divide the factor of a step out again.
			grads := []*tensor.Tensor{nil, ofWeight, ofWeight.Mul(m.levels()).Sum(2).Unsqueeze(2)}
			if tape.Needs(0) {
				grads[0] = grad.MatMul(savedWeight)
			}
			return grads
		}
	})
	if m.bias != nil {
		y = y.Add(m.bias)
	}
	return y
}

func (m *trainedMatrix) keep() {
	m.Steps = m.RoundSteps(m.steps()).Float32s()
	m.Codes.Codes = m.AppendCodes(m.Codes.Codes[:0], m.unrounded.Detach().Snap(m.Levels).Float32s())
}
