package model

import (
	"math"
	"math/rand/v2"

	"github.com/requant-project/requant/tensor"
)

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
