package parts

import (
	"cmp"

	"github.com/requant-project/requant/tensor"
)

// Builder makes layers of weights, and remembers where the linear ones went, so that they can be wrapped.
type Builder struct {
	spec    *Spec
	weights Weights
	slots   linearSlots
	// carrier and mixture are those of the block that is being built.
	carrier *carrier
	mixture *Mixture
}

// identity stands where a model lacks a norm or a rotation.
var identity = LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x })

// Norm builds a norm that has its full name. nil gives a layer that returns its input.
func (b *Builder) Norm(norm *Norm) Layer {
	switch {
	case norm == nil:
		return identity
	case norm.Weight == "":
		return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
			return x.RMSNorm(x.Device().Full(x.DType(), 1, x.Dim(-1)), norm.Epsilon)
		})
	}
	weight := b.weights.Vector(norm.Parameter())
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return norm.Apply(x, weight) })
}

// Linear builds a linear layer, with its bias, into a field of the layer that runs it.
func (b *Builder) Linear(into *Layer, linear Linear) {
	b.slots = append(b.slots, linearSlot{linear, into})
	product := b.weights.Matrix(linear.Weight())
	*into = product
	if linear.Bias {
		bias := b.weights.Vector(linear.bias())
		*into = LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return product.Forward(x).Add(bias) })
	}
}

// rotaryTables are the cosines and sines of a window's positions.
type rotaryTables struct{ cos, sin []float32 }

// Rotary builds the layer that turns heads [batch, tokens, heads, width] by their positions, counted from 0.
// The spec keeps the tables of the last window length, which nearly every call shares.
func (b *Builder) Rotary(rope RoPE) Layer {
	if rope == NoRoPE {
		return identity
	}
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		dev, tokens, pairs := x.Device(), x.Dim(1), cmp.Or(rope.Width, x.Dim(3))/2
		key := rotaryKey{rope, pairs}
		cached, _ := b.spec.rotaryTables.Load(key)
		tables, _ := cached.(rotaryTables)
		if len(tables.cos) != tokens*pairs {
			tables.cos, tables.sin = rope.Tables(tokens, 2*pairs)
			b.spec.rotaryTables.Store(key, tables)
		}
		cos, sin := tensor.FromSlice(dev, tables.cos, tokens, pairs), tensor.FromSlice(dev, tables.sin, tokens, pairs)
		if rope.Width == 0 {
			return x.RoPE(cos, sin)
		}
		rotated, rest := x.Narrow(-1, 0, rope.Width), x.Narrow(-1, rope.Width, x.Dim(3)-rope.Width)
		return tensor.Cat(-1, rotated.RoPE(cos, sin), rest)
	})
}

type rotaryKey struct {
	rope  RoPE
	pairs int
}
