package parts

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// GeGLU is gelu(gate) * up, with GELU in its tanh form.
type GeGLU struct{}

// Apply implements Activation. The tanh form equals x * sigmoid(k*x) for k = sqrt(8/π) * (1 + 0.044715 x²).
// That is silu(k*x) / k, so the fused SwiGLU computes it, and its gradient.
func (GeGLU) Apply(gate, up *tensor.Tensor) *tensor.Tensor {
	scale := math.Sqrt(8 / math.Pi)
	square := gate.Mul(gate)
	k := square.Affine(0.044715*scale, scale)
	square.Free()
	scaledGate, scaledUp := gate.Mul(k), up.Div(k)
	k.Free()
	defer scaledGate.Free()
	defer scaledUp.Free()
	return scaledGate.SwiGLU(scaledUp)
}

// Degree implements Activation.
func (GeGLU) Degree() int { return 1 }
