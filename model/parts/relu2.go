package parts

import "github.com/requant-project/requant/tensor"

// SquaredReLU is relu(up)², for an MLP without a gate.
type SquaredReLU struct{}

// Apply implements Activation.
func (SquaredReLU) Apply(_, up *tensor.Tensor) *tensor.Tensor {
	positive := up.ReLU()
	defer positive.Free()
	return positive.Mul(positive)
}

// Degree implements Activation.
func (SquaredReLU) Degree() int { return 2 }
