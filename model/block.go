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

	linears []linearSlot
}

// linearSlot is where a block keeps one of its linear layers.
type linearSlot struct {
	Linear
	layer *Layer
}

// NewBlock builds one of the model's blocks.
func (c *Config) NewBlock(layer int, weights Weights) *Block {
	return c.newBlock(layer, weights, c.newRotary())
}

func (c *Config) newBlock(layer int, weights Weights, rotary Layer) *Block {
	layout := c.layout(layer)
	attention := &Attention{HeadDim: c.HeadDim, Window: c.Windows[layer], Rotary: rotary}
	if c.QKNorm {
		attention.QueryNorm, attention.KeyNorm = c.newNorm(layout.queryNorm, weights), c.newNorm(layout.keyNorm, weights)
	}
	mlp := &MLP{}
	block := &Block{
		Attention: Residual{c.newNorm(layout.attentionNorm, weights), attention},
		MLP:       Residual{c.newNorm(layout.mlpNorm, weights), mlp},
		linears: []linearSlot{
			{layout.query, &attention.Query}, {layout.key, &attention.Key},
			{layout.value, &attention.Value}, {layout.output, &attention.Output},
			{layout.gate, &mlp.Gate}, {layout.up, &mlp.Up}, {layout.down, &mlp.Down},
		},
	}
	for _, slot := range block.linears {
		*slot.layer = newLinear(slot.Linear, weights)
	}
	return block
}

// Forward runs attention and then the MLP.
func (b *Block) Forward(x *tensor.Tensor) *tensor.Tensor {
	attended := b.Attention.Forward(x)
	defer attended.Free()
	return b.MLP.Forward(attended)
}

// WrapLinears replaces each linear layer with what wrap makes of it: one with an
// adapter beside it, say, or one that observes its input.
func (b *Block) WrapLinears(wrap func(Linear, Layer) Layer) {
	for _, slot := range b.linears {
		*slot.layer = wrap(slot.Linear, *slot.layer)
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

// Attention is causal grouped-query attention with rotary positions.
type Attention struct {
	Query, Key, Value, Output Layer
	// QueryNorm and KeyNorm act on each head, and are nil in most families.
	QueryNorm, KeyNorm Layer
	// Rotary turns heads [batch, tokens, heads, HeadDim] by their positions, counted from 0.
	Rotary          Layer
	HeadDim, Window int
}

// Forward attends within each window of the batch.
func (a *Attention) Forward(x *tensor.Tensor) *tensor.Tensor {
	batch, tokens := x.Dim(0), x.Dim(1)
	heads := func(projection Layer) *tensor.Tensor {
		return projection.Forward(x).Reshape(batch, tokens, -1, a.HeadDim)
	}
	query, key, value := heads(a.Query), heads(a.Key), heads(a.Value)
	if a.QueryNorm != nil {
		query, key = a.QueryNorm.Forward(query), a.KeyNorm.Forward(key)
	}
	mixed := tensor.Attention(a.Rotary.Forward(query), a.Rotary.Forward(key), value, tensor.AttentionOptions{Window: a.Window})
	return a.Output.Forward(mixed.Reshape(batch, tokens, -1))
}

// MLP is the gated feed-forward network.
type MLP struct {
	Gate, Up, Down Layer
}

// Forward returns Down(silu(Gate(x)) * Up(x)).
func (m *MLP) Forward(x *tensor.Tensor) *tensor.Tensor {
	return m.Down.Forward(m.Gate.Forward(x).SwiGLU(m.Up.Forward(x)))
}

// Head turns the last block's hidden states into logits.
type Head struct {
	Norm, Output Layer
}

// NewHead builds the final norm and the projection onto the vocabulary.
func (c *Config) NewHead(weights Weights) *Head {
	return &Head{
		Norm:   c.newNorm(Parameter{FinalNormName, []int{c.Hidden}}, weights),
		Output: weights.Matrix(Parameter{HeadName, []int{c.Vocabulary, c.Hidden}}),
	}
}

// Forward maps [..., hidden] to [..., vocabulary].
func (h *Head) Forward(x *tensor.Tensor) *tensor.Tensor {
	return h.Output.Forward(h.Norm.Forward(x))
}

func (c *Config) newNorm(gain Parameter, weights Weights) Layer {
	vector := weights.Vector(gain)
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.RMSNorm(vector, c.NormEpsilon) })
}

func newLinear(linear Linear, weights Weights) Layer {
	product := weights.Matrix(linear.weight())
	if !linear.Bias {
		return product
	}
	bias := weights.Vector(linear.bias())
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return product.Forward(x).Add(bias) })
}

// newRotary keeps the tables of the last window length, which nearly every call shares.
func (c *Config) newRotary() Layer {
	var cos, sin []float32
	pairs := c.HeadDim / 2
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		dev, tokens := x.Device(), x.Dim(1)
		if len(cos) != tokens*pairs {
			cos, sin = c.RoPE.Tables(tokens, c.HeadDim)
		}
		return x.RoPE(tensor.FromSlice(dev, cos, tokens, pairs), tensor.FromSlice(dev, sin, tokens, pairs))
	})
}
