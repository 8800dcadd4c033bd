package model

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
	// Vector returns a norm's gain or a bias, in the activations' dtype.
	Vector(Parameter) *tensor.Tensor
	// Matrix returns the product with the transpose of a weight [outputs, inputs].
	Matrix(Parameter) Layer
}

// Block is one decoder block. It maps hidden states [batch, tokens, hidden] to the same shape.
type Block struct {
	Attention, MLP Residual

	// Mixture is the MLP's branch in a block that has experts, and otherwise nil.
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
func (c *Config) NewBlock(layer int, weights Weights) *Block {
	b, halves := &builder{Config: c, weights: weights}, c.layout(layer)
	build := func(h half) Residual { return Residual{b.norm(h.norm, c.NormEpsilon), h.branch.build(b)} }
	block := &Block{Attention: build(halves[0]), MLP: build(halves[1])}
	block.Mixture, _ = block.MLP.Branch.(*Mixture)
	block.linears = b.slots
	return block
}

// Forward runs attention and then the MLP.
func (b *Block) Forward(x *tensor.Tensor) *tensor.Tensor {
	attended := b.Attention.Forward(x)
	defer attended.Free()
	return b.MLP.Forward(attended)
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

// Residual is half a block: a branch that reads the normalized hidden state and is added to it.
type Residual struct {
	Norm, Branch Layer
}

// Forward returns x + Branch(Norm(x)), and frees what it made on the way.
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
	return r.Branch.Forward(r.Norm.Forward(x))
}

// builder makes layers of weights, and remembers where the linear ones went.
type builder struct {
	*Config
	weights Weights
	slots   linearSlots
}

func (b *builder) norm(gain Parameter, epsilon float64) Layer {
	vector := b.weights.Vector(gain)
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.RMSNorm(vector, epsilon) })
}

func (b *builder) linear(into *Layer, linear Linear) {
	b.slots = append(b.slots, linearSlot{linear, into})
	product := b.weights.Matrix(linear.weight())
	if *into = product; linear.Bias {
		bias := b.weights.Vector(linear.bias())
		*into = LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return product.Forward(x).Add(bias) })
	}
}
