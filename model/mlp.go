package model

import "github.com/requant-project/requant/tensor"

// MLP is the gated feed-forward network.
type MLP struct {
	Gate, Up, Down Layer
}

// Forward returns Down(silu(Gate(x)) * Up(x)).
func (m *MLP) Forward(x *tensor.Tensor) *tensor.Tensor {
	return m.Down.Forward(m.Gate.Forward(x).SwiGLU(m.Up.Forward(x)))
}

// projections are what a family calls an MLP's three linear layers.
type projections struct{ gate, up, down string }

var usualProjections = projections{"gate_proj", "up_proj", "down_proj"}

// mlpLayout is the branch that builds an MLP.
type mlpLayout struct{ gate, up, down Linear }

func (c *Config) mlpLayout(at path, names projections, width int) *mlpLayout {
	return &mlpLayout{
		gate: at.linear(names.gate, width, c.Hidden, c.MLPBias),
		up:   at.linear(names.up, width, c.Hidden, c.MLPBias),
		down: at.linear(names.down, c.Hidden, width, c.MLPBias),
	}
}

func (l *mlpLayout) vectors() []Parameter { return nil }

func (l *mlpLayout) mappings(norm Parameter) []Mapping {
	return []Mapping{afterNorm(norm, l.gate, l.up), l.inner(AllTokens)}
}

func (l *mlpLayout) inner(expert int) Mapping {
	return Mapping{Producer: &l.up, Consumers: []Linear{l.down}, Expert: expert}
}

func (l *mlpLayout) build(b *builder) Layer {
	mlp := &MLP{}
	b.linear(&mlp.Gate, l.gate)
	b.linear(&mlp.Up, l.up)
	b.linear(&mlp.Down, l.down)
	return mlp
}
