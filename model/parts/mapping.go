package parts

import (
	"math"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// AllTokens is the Expert of a mapping whose input every token reaches.
const AllTokens = -1

// Mapping is one input inside a block: what produces it, and which linear layers read it.
// Dividing the producer's channel k by s[k], and multiplying column k of every consumer and
// router by s[k], leaves the block's output as it was.
type Mapping struct {
	// Norm is the norm that produces the input, if one does. Its channel k is its gain, not its stored weight.
	// A norm that all heads share is narrower than the input, whose scales must then repeat from head to head.
	Norm *Norm
	// Producer is the linear layer whose output rows, with its bias, are the input's channels, if
	// there is one. With neither it nor Norm, no scale can be folded, but the consumers still share an input.
	Producer *Linear
	// FirstRow is the Producer's row that gives the first channel. A fused layer has other rows before it.
	FirstRow int
	// Squared says that a channel grows as the square of its row, as under ReLU².
	Squared bool
	// Consumers may be quantized. Those of a mixture's input include every expert's gate and up.
	Consumers []Linear
	// Routers read the input too, but stay dense: a mixture's router, and any gates or indexers.
	Routers []Linear
	// Beside is set where the Consumers are all routed experts, and the router reads another input. It holds dense
	// layers of the mixture that take no scale: that router, or the projection after latent experts.
	Beside []Linear
	// Expert is the routed expert whose tokens alone reach the input, or AllTokens.
	Expert int
}

// Foldable reports whether a scale on the input can be undone in what produces it.
func (m Mapping) Foldable() bool { return m.Norm != nil || m.Producer != nil }

// Divisors returns what divides each row of the producer, so that the input's channels are divided by scales.
func (m Mapping) Divisors(scales []float32) []float32 {
	if m.Norm != nil {
		return scales[:m.Norm.width]
	}
	divisors := slices.Repeat([]float32{1}, m.Producer.Outputs)
	for i, scale := range scales {
		if m.Squared {
			scale = float32(math.Sqrt(float64(scale)))
		}
		divisors[m.FirstRow+i] = scale
	}
	return divisors
}

// observedModule names a linear layer that sees every row of the input once.
func (m Mapping) observedModule() string {
	if len(m.Routers) > 0 && m.Routers[0].Role == Router {
		return m.Routers[0].Module
	}
	return m.Consumers[0].Module
}

func afterNorm(norm *Norm, consumers ...Linear) Mapping {
	return Mapping{Norm: norm, Consumers: consumers, Expert: AllTokens}
}

// Observe makes each later run of the block call see with the input of each of mappings, which are
// some or all of the block's own, as [tokens, inputs]. index is the position in mappings. An
// expert's input holds only the tokens routed to it, and is not shown when there are none.
// The input, and any tensor that see makes, is freed soon after the call.
func (b *Block) Observe(mappings []Mapping, see func(index int, input *tensor.Tensor)) {
	indexOf := map[string]int{}
	for index, mapping := range mappings {
		if mapping.Beside == nil {
			indexOf[mapping.observedModule()] = index
		} else { // no linear layer sees all of this input
			b.Mixture.observers = append(b.Mixture.observers, func(tokens *tensor.Tensor) { see(index, tokens) })
		}
	}
	b.WrapLinears(func(linear Linear, layer Layer) Layer {
		index, watched := indexOf[linear.Module]
		if !watched {
			return layer
		}
		return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
			see(index, x.Reshape(-1, linear.Inputs))
			return layer.Forward(x)
		})
	})
}
