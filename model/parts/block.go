package parts

import "github.com/requant-project/requant/tensor"

// Layer is a differentiable function of activations. Like any tensor op, it panics with
// a *tensor.Error, which Device.Scope turns into an error.
type Layer interface {
	Forward(x *tensor.Tensor) *tensor.Tensor
}

// LayerFunc makes a Layer of a function.
type LayerFunc func(x *tensor.Tensor) *tensor.Tensor

// Forward calls f.
func (f LayerFunc) Forward(x *tensor.Tensor) *tensor.Tensor { return f(x) }

// Weights supplies the parameters that layers are built from.
type Weights interface {
	// Vector returns a norm's weight or a bias, in the activations' dtype.
	Vector(Parameter) *tensor.Tensor
	// Matrix returns the product with the transpose of a weight [outputs, inputs].
	Matrix(Parameter) Layer
	// Rows returns [len(rows), count]: the columns from first on of some rows of a table, and reads no others.
	// It is called while a layer runs, and panics as a tensor op does.
	Rows(table Parameter, rows []int32, first, count int) *tensor.Tensor
}

// Block is one decoder block. It maps a state [batch, tokens, Spec.StateWidth] to the same shape.
type Block struct {
	Sublayers []Residual
	// Mixture is the branch that has experts, or nil.
	Mixture *Mixture

	linears linearSlots
}

// linearSlot is where a block keeps one of its linear layers.
type linearSlot struct {
	Linear
	layer *Layer
}

type linearSlots []linearSlot

func (slots linearSlots) wrap(wrap func(Linear, Layer) Layer) {
	for _, slot := range slots {
		*slot.layer = wrap(slot.Linear, *slot.layer)
	}
}

// NewBlock builds one of the model's blocks. It asks weights for a routed expert's each time that runs.
func (s *Spec) NewBlock(layer int, weights Weights) *Block {
	b := &Builder{spec: s, weights: weights, carrier: newCarrier(s)}
	path, block := s.blockPath(layer), &Block{}
	for _, sublayer := range s.Blocks[layer] {
		residual := Residual{
			Kind:     sublayer.Branch.Kind(),
			Norm:     b.Norm(path.Norm(sublayer.Pre, s.Hidden)),
			Branch:   sublayer.Branch.Build(path, b),
			PostNorm: b.Norm(path.Norm(sublayer.Post, s.Hidden)),
			scale:    sublayer.Scale,
			carrier:  b.carrier,
		}
		block.Sublayers = append(block.Sublayers, residual)
	}
	block.linears, block.Mixture = b.slots, b.mixture
	return block
}

// Forward runs the sublayers in turn.
func (b *Block) Forward(x *tensor.Tensor) *tensor.Tensor {
	for i, sublayer := range b.Sublayers {
		if i > 0 {
			defer x.Free()
		}
		x = sublayer.Forward(x)
	}
	return x
}

// WrapLinears replaces each linear layer with what wrap makes of it: one with an
// adapter beside it, say, or one that observes its input. Routers are among them.
// A routed expert's are wrapped anew each time that it runs.
func (b *Block) WrapLinears(wrap func(Linear, Layer) Layer) {
	b.linears.wrap(wrap)
	if b.Mixture != nil {
		b.Mixture.wraps = append(b.Mixture.wraps, wrap)
	}
}

// Residual runs a Sublayer.
type Residual struct {
	// Kind is what reports call the branch.
	Kind                   string
	Norm, Branch, PostNorm Layer

	scale   float64
	carrier *carrier
}

// Forward returns x + Update(x), and frees what it made on the way.
func (r Residual) Forward(x *tensor.Tensor) (sum *tensor.Tensor) {
	err := x.Device().Scope(func() error {
		sum = x.Add(r.Update(x)).Keep()
		return nil
	})
	if err != nil {
		panic(err)
	}
	return sum
}

// Update returns what Forward adds to x, free of the rounding that a large x would bring.
func (r Residual) Update(x *tensor.Tensor) *tensor.Tensor {
	update := r.PostNorm.Forward(r.Branch.Forward(r.Norm.Forward(r.carrier.open(x))))
	if r.scale != 0 {
		update = update.MulScalar(r.scale)
	}
	return r.carrier.widen(update)
}
