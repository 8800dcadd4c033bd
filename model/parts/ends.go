package parts

import (
	"cmp"

	"github.com/requant-project/requant/tensor"
)

// ScaleEmbeddings turns rows of the embedding table into the first block's input. It may return rows itself.
func (s *Spec) ScaleEmbeddings(rows *tensor.Tensor) *tensor.Tensor {
	if s.EmbeddingScale != 1 {
		rows = rows.MulScalar(s.EmbeddingScale)
	}
	return (&Builder{spec: s}).Norm(s.EmbeddingNorm).Forward(rows)
}

// Head turns the last block's hidden states into logits.
type Head struct {
	Norm, Output Layer
}

// Forward maps [..., hidden] to [..., vocabulary].
func (h *Head) Forward(x *tensor.Tensor) *tensor.Tensor {
	return h.Output.Forward(h.Norm.Forward(x))
}

// NewFinalNorm builds the norm before the head. It takes the last block's state, and gives the hidden channels alone.
func (s *Spec) NewFinalNorm(weights Weights) Layer {
	norm := (&Builder{spec: s, weights: weights}).Norm(s.OutputNorm())
	return LayerFunc(func(state *tensor.Tensor) *tensor.Tensor { return norm.Forward(s.HiddenState(state)) })
}

// NewOutput adds the model's scale and cap on logits to the product with some or all of the head's rows.
func (s *Spec) NewOutput(product Layer) Layer {
	if s.LogitScale == 0 && s.LogitCap == 0 {
		return product
	}
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		logits := product.Forward(x)
		defer logits.Free()
		if s.LogitCap == 0 {
			return logits.MulScalar(s.LogitScale)
		}
		scaled := logits.MulScalar(cmp.Or(s.LogitScale, 1) / s.LogitCap)
		defer scaled.Free()
		bounded := scaled.Tanh()
		defer bounded.Free()
		return bounded.MulScalar(s.LogitCap)
	})
}
