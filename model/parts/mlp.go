package parts

import "github.com/requant-project/requant/tensor"

// MLPSpec describes a gated feed-forward network.
type MLPSpec struct {
	Names      MLPNames
	Width      int  `key:"intermediate_size"`
	Bias       bool `key:"mlp_bias"`
	Activation Activation
}

// MLPNames are what a family calls an MLP and its three linear layers.
type MLPNames struct{ Module, Gate, Up, Down string }

// UsualMLPNames serve most families.
var UsualMLPNames = MLPNames{"mlp", "gate_proj", "up_proj", "down_proj"}

// Activation joins the outputs of an MLP's first two layers. It must be linear in up, whose rows take folded scales.
type Activation interface {
	Apply(gate, up *tensor.Tensor) *tensor.Tensor
}

// SwiGLU is silu(gate) * up.
type SwiGLU struct{}

// Apply implements Activation.
func (SwiGLU) Apply(gate, up *tensor.Tensor) *tensor.Tensor { return gate.SwiGLU(up) }

// mlpLinears are the linear layers of one MLP.
type mlpLinears struct{ gate, up, down Linear }

func (s MLPSpec) linears(parent Path) mlpLinears {
	at := parent.Child(s.Names.Module)
	return mlpLinears{
		gate: at.Linear(s.Names.Gate, s.Width, at.Hidden, s.Bias),
		up:   at.Linear(s.Names.Up, s.Width, at.Hidden, s.Bias),
		down: at.Linear(s.Names.Down, at.Hidden, s.Width, s.Bias),
	}
}

// downMapping is the input of the down projection.
func (l mlpLinears) downMapping(expert int) Mapping {
	return Mapping{Producer: &l.up, Consumers: []Linear{l.down}, Expert: expert}
}

func (l mlpLinears) build(b *Builder, activation Activation) *MLP {
	mlp := &MLP{Activation: activation}
	b.Linear(&mlp.Gate, l.gate)
	b.Linear(&mlp.Up, l.up)
	b.Linear(&mlp.Down, l.down)
	return mlp
}

// Kind implements Branch.
func (MLPSpec) Kind() string { return "MLP" }

// Mappings implements Branch.
func (s MLPSpec) Mappings(block Path, pre Norm) []Mapping {
	l := s.linears(block)
	return []Mapping{afterNorm(pre, l.gate, l.up), l.downMapping(AllTokens)}
}

// Vectors implements Branch.
func (MLPSpec) Vectors(Path) []Parameter { return nil }

// Cost implements Branch.
func (s MLPSpec) Cost(Path, int) Cost { return Cost{Activations: 3 * int64(s.Width)} }

// Build implements Branch.
func (s MLPSpec) Build(block Path, b *Builder) Layer { return s.linears(block).build(b, s.Activation) }

// MLP runs an MLPSpec.
type MLP struct {
	Gate, Up, Down Layer
	Activation     Activation
}

// Forward returns Down(Activation(Gate(x), Up(x))).
func (m *MLP) Forward(x *tensor.Tensor) *tensor.Tensor {
	return m.Down.Forward(m.Activation.Apply(m.Gate.Forward(x), m.Up.Forward(x)))
}
