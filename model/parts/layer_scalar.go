package parts

import "github.com/requant-project/requant/tensor"

// LayerScalar multiplies the hidden state by a stored number, which is not trained.
// It is a Branch like any other, since adding (scalar - 1) * x to x does that.
type LayerScalar struct{}

// Kind implements Branch.
func (LayerScalar) Kind() string { return "layer scalar" }

// Mappings implements Branch.
func (LayerScalar) Mappings(Path, *Norm) []Mapping { return nil }

// Vectors implements Branch.
func (LayerScalar) Vectors(block Path) []Parameter {
	return []Parameter{block.Vector("layer_scalar", 1)}
}

// Cost implements Branch.
func (LayerScalar) Cost(Path, int) Cost { return Cost{} }

// Build implements Branch.
func (s LayerScalar) Build(block Path, b *Builder) Layer {
	scalar := b.weights.Vector(s.Vectors(block)[0])
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.Mul(scalar.Detach().SubScalar(1)) })
}
