package tune

import (
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// Matrix is a quantized linear layer. Training starts from its Unrounded values, and sets them to nil.
type Matrix struct {
	round.Format
	round.Codes
	Outputs int
	// Decoded is the dtype that loaders round the weights to.
	Decoded tensor.DType
}

// trainedMatrix is the layer that trains a Matrix. Its tensors are [outputs, groups, GroupSize or 1].
type trainedMatrix struct {
	*Matrix
	run *training
	// The variables are unrounded, and logGrowth, which is the logarithm of each step over its value in start.
	unrounded, logGrowth *tensor.Tensor
	start, zero          *tensor.Tensor
}

func newTrainedMatrix(run *training, matrix *Matrix) *trainedMatrix {
	dev, outputs := run.dev, matrix.Outputs
	groups := len(matrix.Zeros) / outputs
	zeros := make([]float32, len(matrix.Zeros))
	for i, zero := range matrix.Zeros {
		zeros[i] = float32(zero)
	}
	unrounded := tensor.FromSlice(dev, matrix.Unrounded, outputs, groups, matrix.GroupSize)
	m := &trainedMatrix{
		Matrix: matrix, run: run,
		unrounded: run.variable(unrounded, matrix.Spacing()),
		logGrowth: run.variable(dev.Zeros(tensor.F32, outputs, groups, 1), growthRate),
		start:     tensor.FromSlice(dev, matrix.Stored(matrix.Codes), outputs, groups, 1),
		zero:      tensor.FromSlice(dev, zeros, outputs, groups, 1),
	}
	matrix.Unrounded = nil
	run.savers = append(run.savers, m.save)
	return m
}

// inPlaceOf returns the layer with the bias of a calibrated one.
func (m *trainedMatrix) inPlaceOf(linear model.Linear, calibrated model.Layer) model.Layer {
	if !linear.Bias {
		return m
	}
	bias := calibrated.Forward(m.run.dev.Zeros(tensor.F32, 1, linear.Inputs))
	return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return m.Forward(x).Add(bias) })
}

func (m *trainedMatrix) steps() *tensor.Tensor { return m.start.Mul(m.logGrowth.Exp()) }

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
		stored := m.Stored(round.Codes{Steps: m.RoundSteps(steps).Float32s(), Draft: m.Draft})
		steps = tensor.FromSlice(m.run.dev, stored, steps.Shape()...)
		dtype = m.Decoded
	}
	operands := []*tensor.Tensor{x, m.unrounded, steps}
	return tensor.Apply("LinearRounded", operands, func(tape *tensor.Tape) (*tensor.Tensor, tensor.Rule) {
		outputs, inputs := steps.Dim(0), x.Dim(-1)
		weight := m.levels().Mul(steps).Cast(dtype).Reshape(outputs, inputs)
		savedWeight, savedInput := tape.Save(weight), tape.Save(x)
		return x.Linear(weight), func(grad *tensor.Tensor) []*tensor.Tensor {
			rows := savedInput.Reshape(-1, inputs).Cast(tensor.BF16)
			ofWeight := grad.Reshape(-1, outputs).Transpose(0, 1).MatMul(rows).Reshape(m.unrounded.Shape()...)
			// This is the straight-through estimator. It omits the factor of the step, which Adam would divide out.
			grads := []*tensor.Tensor{nil, ofWeight, ofWeight.Mul(m.levels()).Sum(2).Unsqueeze(2)}
			if tape.Needs(0) {
				grads[0] = grad.MatMul(savedWeight)
			}
			return grads
		}
	})
}

func (m *trainedMatrix) save() {
	m.Steps = m.RoundSteps(m.steps()).Float32s()
	m.unrounded.Detach().ReadCodes(m.Codes.Codes, m.Levels)
}
