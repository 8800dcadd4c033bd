package parts

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// MambaSpec describes a Mamba-2 mixer: a short convolution, the selective scan, a gate and a norm.
type MambaSpec struct {
	Module  string
	Heads   int `key:"mamba_num_heads"`
	HeadDim int `key:"mamba_head_dim"`
	// Groups of consecutive heads share B and C, and are normalized together.
	Groups          int     `key:"n_groups"`
	StateSize       int     `key:"ssm_state_size"`
	Taps            int     `key:"conv_kernel"`
	Bias            bool    `key:"use_bias"`
	ConvolutionBias bool    `key:"use_conv_bias"`
	MinStep         float64 `key:"time_step_min"`
	Norm            Norm
}

// widths returns the width of the scan's input x, and that of B or of C.
func (s MambaSpec) widths() (inner, state int) { return s.Heads * s.HeadDim, s.Groups * s.StateSize }

// linears returns in_proj, which gives the gate z, x, B, C and the time steps, and out_proj.
func (s MambaSpec) linears(block Path) (input, output Linear) {
	at := block.Child(s.Module)
	inner, state := s.widths()
	return at.Linear("in_proj", 2*inner+2*state+s.Heads, at.Hidden, s.Bias),
		at.Linear("out_proj", at.Hidden, inner, s.Bias)
}

func (s MambaSpec) norm(block Path) *Norm {
	return block.Child(s.Module).Norm(&s.Norm, s.Heads*s.HeadDim)
}

func (s MambaSpec) skip(block Path) Parameter { return block.Child(s.Module).Vector("D", s.Heads) }

func (s MambaSpec) recurrent(block Path) recurrentSpec {
	inner, state := s.widths()
	return recurrentSpec{
		at: block.Child(s.Module), heads: s.Heads, channels: inner + 2*state, taps: s.Taps,
		convolutionBias: s.ConvolutionBias,
	}
}

// Kind implements Branch.
func (MambaSpec) Kind() string { return "Mamba" }

// Mappings implements Branch.
func (s MambaSpec) Mappings(block Path, pre *Norm) []Mapping {
	input, output := s.linears(block)
	return []Mapping{afterNorm(pre, input), afterNorm(s.norm(block), output)}
}

// Vectors implements Branch.
func (s MambaSpec) Vectors(block Path) []Parameter {
	return append(s.recurrent(block).vectors(), s.skip(block), s.norm(block).Parameter())
}

// Cost implements Branch. A token writes its head's state once, and reads it once.
func (s MambaSpec) Cost(Path, int) Cost {
	inner, state := s.widths()
	return Cost{
		Multiplications: 2 * float64(inner) * float64(s.StateSize),
		Activations:     7*int64(inner) + 4*int64(state),
	}
}

// Build implements Branch.
func (s MambaSpec) Build(block Path, b *Builder) Layer {
	m := &Mamba{
		spec: s, recurrent: s.recurrent(block).build(b), groupNorm: b.Norm(&Norm{Epsilon: s.Norm.Epsilon}),
		skip: b.weights.Vector(s.skip(block)), normWeight: b.weights.Vector(s.norm(block).Parameter()),
	}
	input, output := s.linears(block)
	b.Linear(&m.Input, input)
	b.Linear(&m.Output, output)
	return m
}

// Mamba runs a MambaSpec.
type Mamba struct {
	Input, Output Layer

	spec MambaSpec
	recurrent
	groupNorm        Layer
	skip, normWeight *tensor.Tensor
}

// Forward starts each window of the batch from an empty state.
func (m *Mamba) Forward(hidden *tensor.Tensor) *tensor.Tensor {
	s := m.spec
	inner, state := s.widths()
	projected := split(m.Input.Forward(hidden), inner, inner, state, state, s.Heads)
	gate, convolved := projected[0], m.convolve(projected[1:4]...)
	x, b, c := inHeads(convolved[0], s.HeadDim), inHeads(convolved[1], s.StateSize), inHeads(convolved[2], s.StateSize)
	step := m.timeStep(projected[4]).Clamp(s.MinStep, math.Inf(1))

	scanned, skipped := tensor.Mamba2Scan(c, b, x, m.logDecay(step), step), x.Mul(m.skip.Unsqueeze(1))
	mixed := scanned.Add(skipped)
	scanned.Free()
	skipped.Free()
	normed := m.groupNorm.Forward(inHeads(gate.SwiGLU(joinHeads(mixed)), inner/s.Groups))
	mixed.Free()
	return m.Output.Forward(joinHeads(normed).Mul(s.Norm.Gain(m.normWeight)))
}
