package parts

import "github.com/requant-project/requant/tensor"

// MLPSpec describes a feed-forward network.
type MLPSpec struct {
	Names      MLPNames
	Width      int  `key:"intermediate_size"`
	Bias       bool `key:"mlp_bias"`
	Activation Activation
	// Interleaved says that in a layer that is both, the gate has the even rows and up the odd.
	Interleaved bool
}

// MLPNames are what a family calls an MLP and its linear layers. Gate is empty in an MLP that has none.
// It equals Up where one layer gives the gate's rows and then up's.
type MLPNames struct{ Module, Gate, Up, Down string }

// UsualMLPNames serve most families.
var UsualMLPNames = MLPNames{"mlp", "gate_proj", "up_proj", "down_proj"}

// Activation joins the outputs of an MLP's first layers. gate is nil in an MLP that has none.
type Activation interface {
	Apply(gate, up *tensor.Tensor) *tensor.Tensor
	// Degree is the d for which multiplying up by any s > 0 multiplies the result by s to the power d: 1 or 2.
	// It is 0 if there is none, and no scale can then be folded into up's rows.
	Degree() int
}

// SwiGLU is silu(gate) * up.
type SwiGLU struct{}

// Apply implements Activation.
func (SwiGLU) Apply(gate, up *tensor.Tensor) *tensor.Tensor { return gate.SwiGLU(up) }

// Degree implements Activation.
func (SwiGLU) Degree() int { return 1 }

// mlpLinears are the linear layers of one MLP.
type mlpLinears struct {
	// first read the MLP's input: the gate and then up, or one layer that is both, or up alone.
	first       []Linear
	down        Linear
	activation  Activation
	interleaved bool
}

func (s MLPSpec) linears(parent Path, role Role) mlpLinears {
	at := parent.Child(s.Names.Module)
	linear := func(name string, outputs, inputs int) Linear {
		l := at.Linear(name, outputs, inputs, s.Bias)
		l.Role = role
		return l
	}
	l := mlpLinears{down: linear(s.Names.Down, at.Hidden, s.Width), activation: s.Activation}
	l.interleaved = s.Interleaved
	switch s.Names.Gate {
	case "":
		l.first = []Linear{linear(s.Names.Up, s.Width, at.Hidden)}
	case s.Names.Up:
		l.first = []Linear{linear(s.Names.Up, 2*s.Width, at.Hidden)}
	default:
		l.first = []Linear{linear(s.Names.Gate, s.Width, at.Hidden), linear(s.Names.Up, s.Width, at.Hidden)}
	}
	return l
}

func (l mlpLinears) up() Linear { return l.first[len(l.first)-1] }

// downMapping is the input of the down projection.
func (l mlpLinears) downMapping(expert int) Mapping {
	mapping := Mapping{Consumers: []Linear{l.down}, Expert: expert}
	if degree := l.activation.Degree(); degree > 0 && !l.interleaved {
		up := l.up()
		mapping.Producer, mapping.FirstRow, mapping.Squared = &up, up.Outputs-l.down.Inputs, degree == 2
	}
	return mapping
}

func (l mlpLinears) build(b *Builder) *MLP {
	mlp := &MLP{Activation: l.activation, isFused: l.up().Outputs > l.down.Inputs, isInterleaved: l.interleaved}
	if len(l.first) > 1 {
		b.Linear(&mlp.Gate, l.first[0])
	}
	b.Linear(&mlp.Up, l.up())
	b.Linear(&mlp.Down, l.down)
	return mlp
}

// Kind implements Branch.
func (MLPSpec) Kind() string { return "MLP" }

// Mappings implements Branch.
func (s MLPSpec) Mappings(block Path, pre *Norm) []Mapping {
	l := s.linears(block, Plain)
	return []Mapping{afterNorm(pre, l.first...), l.downMapping(AllTokens)}
}

// Vectors implements Branch.
func (MLPSpec) Vectors(Path) []Parameter { return nil }

// Cost implements Branch.
func (s MLPSpec) Cost(Path, int) Cost { return Cost{Activations: 3 * int64(s.Width)} }

// Build implements Branch.
func (s MLPSpec) Build(block Path, b *Builder) Layer { return s.linears(block, Plain).build(b) }

// MLP runs an MLPSpec. Gate is nil if there is none, or if it is fused into Up.
type MLP struct {
	Gate, Up, Down Layer
	Activation     Activation

	isFused, isInterleaved bool
}

// Forward returns Down(Activation(Gate(x), Up(x))).
func (m *MLP) Forward(x *tensor.Tensor) *tensor.Tensor {
	var gate *tensor.Tensor
	if m.Gate != nil {
		gate = m.Gate.Forward(x)
	}
	up := m.Up.Forward(x)
	if width := up.Dim(-1); m.isInterleaved {
		gate, up = up.Slice(-1, 0, width, 2), up.Slice(-1, 1, width, 2)
	} else if m.isFused {
		halves := up.Chunk(-1, 2)
		gate, up = halves[0], halves[1]
	}
	return m.Down.Forward(m.Activation.Apply(gate, up))
}
