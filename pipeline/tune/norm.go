package tune

import "github.com/requant-project/requant/tensor"

// Norm is an RMS norm, and the dtype that holds its gain.
type Norm struct {
	Gain    []float32
	Epsilon float64
	DType   tensor.DType
}

// trainedNorm is the layer that computes with a Norm under training.
type trainedNorm struct {
	*Norm
	run *training
	// growth, the logarithm of the gain over its start, is the variable.
	start, growth *tensor.Tensor
}

func newTrainedNorm(run *training, norm *Norm) *trainedNorm {
	n := &trainedNorm{
		Norm: norm, run: run, start: tensor.FromSlice(run.dev, norm.Gain),
		growth: run.variable(run.dev.Zeros(tensor.F32, len(norm.Gain)), growthRate),
	}
	run.keepers = append(run.keepers, func() { n.Gain = n.gain().Float32s() })
	return n
}

func (n *trainedNorm) gain() *tensor.Tensor {
	gain := n.start.Mul(n.growth.Exp())
	if n.run.asStored {
		return gain.Cast(n.DType).Cast(tensor.F32)
	}
	return gain
}

// Forward implements model.Layer.
func (n *trainedNorm) Forward(x *tensor.Tensor) *tensor.Tensor { return x.RMSNorm(n.gain(), n.Epsilon) }
