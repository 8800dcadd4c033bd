package tune

import (
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

// Norm is an RMS norm, with the values of its stored weight and the dtype that holds them.
type Norm struct {
	model.Norm
	Values []float32
	DType  tensor.DType
}

// trainedNorm is the layer that computes with a Norm under training.
type trainedNorm struct {
	*Norm
	run *training
	// logGrowth, the logarithm of the gain over its start, is the variable.
	start, logGrowth *tensor.Tensor
}

func newTrainedNorm(run *training, norm *Norm) *trainedNorm {
	n := &trainedNorm{
		Norm: norm, run: run, start: norm.Gain(tensor.FromSlice(run.dev, norm.Values)),
		logGrowth: run.variable(run.dev.Zeros(tensor.F32, len(norm.Values)), growthRate),
	}
	run.savers = append(run.savers, func() { n.Values = n.weight().Float32s() })
	return n
}

func (n *trainedNorm) weight() *tensor.Tensor {
	weight := n.WeightFor(n.start.Mul(n.logGrowth.Exp()))
	if n.run.asStored {
		return weight.Cast(n.DType).Cast(tensor.F32)
	}
	return weight
}

// Forward implements model.Layer.
func (n *trainedNorm) Forward(x *tensor.Tensor) *tensor.Tensor { return n.Apply(x, n.weight()) }
