package model

import (
	"cmp"
	"math"
	"math/rand/v2"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/tensor"
)

// Tensors holds a whole model on a device, by weight name. As variables, they can be trained.
type Tensors map[string]*tensor.Tensor

// Vector implements Weights.
func (t Tensors) Vector(p Parameter) *tensor.Tensor { return t[p.Name] }

// Matrix implements Weights. Without a head of its own, a model reads its embedding.
func (t Tensors) Matrix(p Parameter) Layer {
	if p.Name == HeadName && t[HeadName] == nil {
		return dense(cmp.Or(t[EmbeddingName], t[strings.TrimPrefix(EmbeddingName, codec.BasePrefix)]))
	}
	return dense(t[p.Name])
}

func dense(weight *tensor.Tensor) Layer {
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.Linear(weight) })
}

// NewVariables makes an untrained F32 model, initialized as transformers does.
func (c *Config) NewVariables(dev *tensor.Device, random *rand.Rand) Tensors {
	const deviation = 0.02
	variables := Tensors{}
	for _, p := range c.Parameters() {
		var values *tensor.Tensor
		switch {
		case len(p.Shape) == 2:
			normal := dev.Normal(random, tensor.F32, p.Shape...)
			values = normal.MulScalar(deviation)
			normal.Free()
		case strings.HasSuffix(p.Name, "bias"):
			values = dev.Zeros(tensor.F32, p.Shape...)
		default:
			values = dev.Full(tensor.F32, 1, p.Shape...)
		}
		variables[p.Name] = values.Variable()
		values.Free()
	}
	return variables
}

// Logits runs the whole model on I32 tokens [batch, tokens] and returns [batch, tokens, vocabulary].
func (c *Config) Logits(weights Tensors, tokens *tensor.Tensor) *tensor.Tensor {
	hidden := weights[c.name(EmbeddingName)].IndexSelect(0, tokens)
	for layer := range c.Layers {
		hidden = c.NewBlock(layer, weights).Forward(hidden)
	}
	return c.NewHead(weights).Forward(hidden)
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

// LoRA is a frozen linear layer with a trainable correction of low rank beside it.
type LoRA struct {
	Base Layer
	// Down [rank, inputs] and Up [outputs, rank] are variables.
	Down, Up *tensor.Tensor
}

// NewLoRA adapts base, which computes linear. Up starts at zero, so nothing changes before training.
func NewLoRA(dev *tensor.Device, random *rand.Rand, linear Linear, base Layer, rank int) *LoRA {
	bound := 1 / math.Sqrt(float64(linear.Inputs))
	return &LoRA{
		Base: base,
		Down: dev.Uniform(random, tensor.F32, rank, linear.Inputs).Affine(2*bound, -bound).Variable(),
		Up:   dev.Zeros(tensor.F32, linear.Outputs, rank).Variable(),
	}
}

// Forward returns Base(x) + x Downᵀ Upᵀ.
func (l *LoRA) Forward(x *tensor.Tensor) *tensor.Tensor {
	return l.Base.Forward(x).Add(x.Linear(l.Down).Linear(l.Up))
}
