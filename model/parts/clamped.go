package parts

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// ClampedSwiGLU is g * sigmoid(Alpha * g) * (u + 1), where g is the gate capped at Limit, and u is up within ±Limit.
type ClampedSwiGLU struct {
	Alpha float64 `key:"swiglu_alpha"`
	Limit float64 `key:"swiglu_limit"`
}

// Apply implements Activation. g * sigmoid(Alpha * g) is silu(Alpha * g) / Alpha, so the fused SwiGLU computes it.
func (c ClampedSwiGLU) Apply(gate, up *tensor.Tensor) *tensor.Tensor {
	capped, clamped := gate.Clamp(math.Inf(-1), c.Limit), up.Clamp(-c.Limit, c.Limit)
	scaledGate, scaledUp := capped.MulScalar(c.Alpha), clamped.Affine(1/c.Alpha, 1/c.Alpha)
	capped.Free()
	clamped.Free()
	defer scaledGate.Free()
	defer scaledUp.Free()
	return scaledGate.SwiGLU(scaledUp)
}

// Degree implements Activation. The clamp and the added 1 leave no scale that could be folded.
func (ClampedSwiGLU) Degree() int { return 0 }
