package parts

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// PerLayerInputs describes a short vector that each token gives to each block. It is the sum of two terms, over
// sqrt(2): the token's row of a second embedding table, and a normalized projection of its usual embedding.
// That table and that projection lie outside the blocks, and hold Width channels for each block in turn.
//
// As a Branch, it gates the vector by the hidden state, and projects the result back to the hidden width.
type PerLayerInputs struct {
	Vocabulary int `key:"vocab_size_per_layer_input"`
	Width      int `key:"hidden_size_per_layer_input"`
	// Norm follows the projection of the embedding.
	Norm       *Norm
	Activation Activation
}

// outside names the weights that all blocks share.
func (p PerLayerInputs) outside(s *Spec) (table, projection Parameter, norm *Norm) {
	root := Path{prefix: s.Root}
	table = root.Vector("embed_tokens_per_layer.weight", p.Vocabulary, s.Layers*p.Width)
	projection = root.Vector("per_layer_model_projection.weight", s.Layers*p.Width, s.Hidden)
	return table, projection, root.Norm(p.Norm, p.Width)
}

func (p PerLayerInputs) linears(block Path) (gate, output Linear) {
	return block.Linear("per_layer_input_gate", p.Width, block.Hidden, false),
		block.Linear("per_layer_projection", block.Hidden, p.Width, false)
}

// Kind implements Branch.
func (PerLayerInputs) Kind() string { return "per-layer input" }

// Mappings implements Branch.
func (p PerLayerInputs) Mappings(block Path, pre *Norm) []Mapping {
	gate, output := p.linears(block)
	return []Mapping{afterNorm(pre, gate), {Consumers: []Linear{output}, Expert: AllTokens}}
}

// Vectors implements Branch.
func (PerLayerInputs) Vectors(Path) []Parameter { return nil }

// Cost implements Branch.
func (p PerLayerInputs) Cost(block Path, _ int) Cost {
	return Cost{Multiplications: float64(p.Width * block.Hidden), Activations: int64(2*block.Hidden + 8*p.Width)}
}

// Build implements Branch.
func (p PerLayerInputs) Build(block Path, b *Builder) Layer {
	l := &perLayerInput{PerLayerInputs: p, carrier: b.carrier, weights: b.weights, first: block.layer * p.Width}
	table, projection, norm := p.outside(b.spec)
	l.table, l.projection, l.norm = table, projection, b.Norm(norm)
	gate, output := p.linears(block)
	b.Linear(&l.gate, gate)
	b.Linear(&l.output, output)
	return l
}

// perLayerInput runs PerLayerInputs in one block.
type perLayerInput struct {
	PerLayerInputs
	gate, output, norm Layer

	carrier           *carrier
	weights           Weights
	table, projection Parameter
	// first is the block's first column of the table, and its first row of the projection.
	first int
}

func (l *perLayerInput) Forward(x *tensor.Tensor) *tensor.Tensor {
	gate := l.gate.Forward(x)
	return l.output.Forward(l.Activation.Apply(gate, l.vectors().Reshape(gate.Shape()...)))
}

// vectors returns [tokens, Width]. It reads only this block's share of the tokens' own rows.
func (l *perLayerInput) vectors() *tensor.Tensor {
	spec, ids := l.carrier.spec, l.carrier.ids()
	ownRows := make([]int32, l.Width)
	for i := range ownRows {
		ownRows[i] = int32(l.first + i)
	}
	embeddings := spec.ScaleEmbeddings(l.weights.Rows(spec.Embedding(), ids, 0, spec.Hidden))
	projected := embeddings.Linear(l.weights.Rows(l.projection, ownRows, 0, spec.Hidden))
	projected = l.norm.Forward(projected.DivScalar(math.Sqrt(float64(spec.Hidden))))
	stored := l.weights.Rows(l.table, ids, l.first, l.Width).MulScalar(math.Sqrt(float64(l.Width)))
	return projected.Add(stored).DivScalar(math.Sqrt2)
}
