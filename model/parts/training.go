package parts

import (
	"math/rand/v2"
	"strings"

	"github.com/requant-project/requant/tensor"
)

// Tensors holds a whole model on a device, by weight name. As variables, they can be trained.
type Tensors map[string]*tensor.Tensor

// Vector implements Weights.
func (t Tensors) Vector(p Parameter) *tensor.Tensor { return t[p.Name] }

// Matrix implements Weights.
func (t Tensors) Matrix(p Parameter) Layer { return Dense(t[p.Name]) }

// Rows implements Weights.
func (t Tensors) Rows(table Parameter, rows []int32, first, count int) *tensor.Tensor {
	whole := t[table.Name]
	return whole.IndexSelect(0, tensor.FromSlice(whole.Device(), rows)).Narrow(1, first, count)
}

// Dense returns the linear layer of a weight [outputs, inputs].
func Dense(weight *tensor.Tensor) Layer {
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.Linear(weight) })
}

// NewVariables makes an untrained F32 model, initialized as transformers does.
func (s *Spec) NewVariables(dev *tensor.Device, random *rand.Rand) Tensors {
	const deviation = 0.02
	variables := Tensors{}
	for _, p := range s.Parameters() {
		var values *tensor.Tensor
		switch {
		case len(p.Shape) == 2:
			normal := dev.Normal(random, tensor.F32, p.Shape...)
			values = normal.MulScalar(deviation)
			normal.Free()
		case strings.HasSuffix(p.Name, "bias"):
			values = dev.Zeros(tensor.F32, p.Shape...)
		default: // a norm, whose gain starts at 1
			values = dev.Full(tensor.F32, 1-s.FinalNorm.Offset, p.Shape...)
		}
		variables[p.Name] = values.Variable()
		values.Free()
	}
	return variables
}

// Logits runs the whole model on I32 tokens [batch, tokens] and returns [batch, tokens, vocabulary].
func (s *Spec) Logits(weights Tensors, tokens *tensor.Tensor) *tensor.Tensor {
	embedding, head := weights[s.Embedding().Name], weights[s.HeadName]
	if head == nil {
		head = embedding
	}
	hidden := s.FirstState(tokens, embedding.IndexSelect(0, tokens))
	for layer := range s.Blocks {
		hidden = s.NewBlock(layer, weights).Forward(hidden)
	}
	return s.NewOutput(Dense(head)).Forward(s.NewFinalNorm(weights).Forward(hidden))
}

// NewVariables makes an untrained F32 model of the usual decoder.
func (c *Config) NewVariables(dev *tensor.Device, random *rand.Rand) Tensors {
	return c.Spec().NewVariables(dev, random)
}

// Logits runs the usual decoder, as Spec.Logits does.
func (c *Config) Logits(weights Tensors, tokens *tensor.Tensor) *tensor.Tensor {
	return c.Spec().Logits(weights, tokens)
}

// Gradients returns what each variable has gathered. That is zero for an expert that had no token.
func (t Tensors) Gradients() Tensors {
	gradients := Tensors{}
	for name, variable := range t {
		if gradients[name] = variable.Grad(); gradients[name] == nil {
			gradients[name] = variable.Device().Zeros(variable.DType(), variable.Shape()...)
		}
	}
	return gradients
}
