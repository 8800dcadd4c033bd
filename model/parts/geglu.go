package parts

import "github.com/requant-project/requant/tensor"

// GeGLU is gelu(gate) * up, with GELU in its tanh form.
type GeGLU struct{}

// Apply implements Activation.
func (GeGLU) Apply(gate, up *tensor.Tensor) *tensor.Tensor { return gate.GeGLU(up) }

// Degree implements Activation.
func (GeGLU) Degree() int { return 1 }
