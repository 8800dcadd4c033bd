package model

import "github.com/requant-project/requant/tensor"

// AllTokens is the Expert of a mapping whose input every token reaches.
const AllTokens = -1

// Mapping is one input inside a block: what produces it, and which linear layers read it.
// Dividing the producer's channel k by s[k], and multiplying column k of every consumer and
// router by s[k], leaves the block's output as it was.
type Mapping struct {
	// Norm names the gain of the norm that produces the input, if one does.
	Norm string
	// Producer is the linear layer whose output rows, with its bias, are the input's channels, if
	// there is one. With neither it nor Norm, no scale can be folded, but the consumers still share an input.
	Producer *Linear
	// Consumers may be quantized. Those of a mixture's input include every expert's gate and up.
	Consumers []Linear
	// Routers read the input too, but stay dense.
	Routers []Linear
	// Expert is the routed expert whose tokens alone reach the input, or AllTokens.
	Expert int
}

// Foldable reports whether a scale on the input can be undone in what produces it.
func (m Mapping) Foldable() bool { return m.Norm != "" || m.Producer != nil }

// witness names the reader that sees every row of the input once.
func (m Mapping) witness() string {
	if len(m.Routers) > 0 {
		return m.Routers[0].Module
	}
	return m.Consumers[0].Module
}

// Mappings lists a block's inputs in the order that they are computed, experts by number.
// Each linear layer reads exactly one, and a Producer is a consumer of an earlier one.
func (c *Config) Mappings(layer int) []Mapping {
	var mappings []Mapping
	for _, half := range c.layout(layer) {
		mappings = append(mappings, half.branch.mappings(half.norm)...)
	}
	return mappings
}

func afterNorm(norm Parameter, consumers ...Linear) Mapping {
	return Mapping{Norm: norm.Name, Consumers: consumers, Expert: AllTokens}
}

// Observe makes each later run of the block show see the input of each of mappings, which are
// some or all of the block's own, as [tokens, inputs]. index is the position in mappings. An
// expert's input holds only the tokens routed to it, and is not shown when there are none.
// The input, and any tensor that see makes, is freed soon after the call.
func (b *Block) Observe(mappings []Mapping, see func(index int, input *tensor.Tensor)) {
	witnesses := map[string]int{}
	for index, mapping := range mappings {
		witnesses[mapping.witness()] = index
	}
	b.WrapLinears(func(linear Linear, layer Layer) Layer {
		index, watched := witnesses[linear.Module]
		if !watched {
			return layer
		}
		return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
			see(index, x.Reshape(-1, linear.Inputs))
			return layer.Forward(x)
		})
	})
}
