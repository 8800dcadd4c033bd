package parts

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// LatentSpec describes causal multi-head latent attention, whose keys and values, and often queries, pass through
// a narrow, normalized vector.
type LatentSpec struct {
	Module string
	Heads  int `key:"num_attention_heads"`
	// QueryRank and KeyRank are those vectors' widths. With no QueryRank, queries come straight from the input.
	QueryRank          int `key:"q_lora_rank"`
	KeyRank            int `key:"kv_lora_rank"`
	QueryNorm, KeyNorm *Norm
	// A query or key head is PlainDim elements without position, and then RotaryDim with.
	PlainDim  int  `key:"qk_nope_head_dim"`
	RotaryDim int  `key:"qk_rope_head_dim"`
	ValueDim  int  `key:"v_head_dim"`
	Bias      bool `key:"attention_bias"`
	RoPE      RoPE
	// Interleaved rotates neighbours together, not halves.
	Interleaved bool `key:"rope_interleave"`
	// ScoreFactor multiplies the scores, on top of 1/sqrt(the width of a head).
	ScoreFactor float64 `key:"mscale_all_dim's factor on the scores"`
	Indexer     Indexer
}

// Indexer describes the module that picks each query's keys in sparse attention. The zero value stands for none.
// It is never run, since it picks every key of a window of up to Spec.DenseTokens. But scales are folded into it.
type Indexer struct {
	Heads   int `key:"index_n_heads"`
	HeadDim int `key:"index_head_dim"`
}

const indexerModule = "indexer"

// latentWeights names a LatentSpec's weights. Without a QueryRank, queryDown and queryNorm do not exist.
type latentWeights struct {
	queryDown, query, keyDown, keyUp, output Linear
	queryNorm, keyNorm                       *Norm
}

func (s LatentSpec) weights(block Path) latentWeights {
	at, queryWidth := block.Child(s.Module), s.Heads*(s.PlainDim+s.RotaryDim)
	w := latentWeights{
		queryDown: at.Linear("q_a_proj", s.QueryRank, at.Hidden, s.Bias),
		queryNorm: at.Norm(s.QueryNorm, s.QueryRank),
		query:     at.Linear("q_b_proj", queryWidth, s.QueryRank, false),
		keyDown:   at.Linear("kv_a_proj_with_mqa", s.KeyRank+s.RotaryDim, at.Hidden, s.Bias),
		keyNorm:   at.Norm(s.KeyNorm, s.KeyRank),
		keyUp:     at.Linear("kv_b_proj", s.Heads*(s.PlainDim+s.ValueDim), s.KeyRank, false),
		output:    at.Linear("o_proj", at.Hidden, s.Heads*s.ValueDim, s.Bias),
	}
	if s.QueryRank == 0 {
		w.query = at.Linear("q_proj", queryWidth, at.Hidden, false)
		w.query.Fused, w.keyDown.Fused, w.queryNorm = "", "", nil
	}
	return w
}

// Kind implements Branch.
func (LatentSpec) Kind() string { return "attention" }

// Mappings implements Branch.
func (s LatentSpec) Mappings(block Path, pre *Norm) []Mapping {
	w := s.weights(block)
	first := []Mapping{afterNorm(pre, w.query, w.keyDown)}
	if s.QueryRank > 0 {
		first = []Mapping{afterNorm(pre, w.queryDown, w.keyDown), afterNorm(w.queryNorm, w.query)}
	}
	if index := s.Indexer; index.Heads > 0 {
		at := block.Child(s.Module).Child(indexerModule)
		first[0].Routers = []Linear{
			at.Sensitive("wk", index.HeadDim, at.Hidden), at.Sensitive("weights_proj", index.Heads, at.Hidden),
		}
		first[1].Routers = []Linear{at.Sensitive("wq_b", index.Heads*index.HeadDim, s.QueryRank)}
	}
	return append(first, afterNorm(w.keyNorm, w.keyUp), Mapping{Consumers: []Linear{w.output}, Expert: AllTokens})
}

// Vectors implements Branch.
func (s LatentSpec) Vectors(block Path) []Parameter {
	w := s.weights(block)
	vectors := weightsOf(w.queryNorm, w.keyNorm)
	if width := s.Indexer.HeadDim; width > 0 {
		at := block.Child(s.Module).Child(indexerModule)
		vectors = append(vectors, at.Vector("k_norm.weight", width), at.Vector("k_norm.bias", width))
	}
	return vectors
}

// Cost implements Branch.
func (s LatentSpec) Cost(_ Path, tokens int) Cost {
	return attentionCost(s.Heads, s.PlainDim+s.RotaryDim, s.ValueDim, 0, tokens)
}

// Build implements Branch.
func (s LatentSpec) Build(block Path, b *Builder) Layer {
	w := s.weights(block)
	a := &LatentAttention{LatentSpec: s, KeyNorm: b.Norm(w.keyNorm), Rotary: b.Rotary(s.RoPE)}
	if s.QueryRank > 0 {
		a.QueryNorm = b.Norm(w.queryNorm)
		b.Linear(&a.QueryDown, w.queryDown)
	}
	b.Linear(&a.Query, w.query)
	b.Linear(&a.KeyDown, w.keyDown)
	b.Linear(&a.KeyUp, w.keyUp)
	b.Linear(&a.Output, w.output)
	return a
}

// LatentAttention runs a LatentSpec.
type LatentAttention struct {
	LatentSpec
	// QueryDown and QueryNorm are nil without a QueryRank.
	QueryDown, QueryNorm, Query Layer
	// KeyDown gives the latent vector, and then one rotary key that all heads share.
	// KeyUp gives each head's plain key and its value.
	KeyDown, KeyNorm, KeyUp Layer
	Rotary, Output          Layer
}

// Forward attends within each window of the batch.
func (a *LatentAttention) Forward(x *tensor.Tensor) *tensor.Tensor {
	batch, tokens, headDim := x.Dim(0), x.Dim(1), a.PlainDim+a.RotaryDim
	query, compressed := x, a.KeyDown.Forward(x)
	if a.QueryDown != nil {
		query = a.QueryNorm.Forward(a.QueryDown.Forward(x))
	}
	query = a.Query.Forward(query).Reshape(batch, tokens, -1, headDim)
	query = tensor.Cat(-1, query.Narrow(-1, 0, a.PlainDim), a.rotate(query.Narrow(-1, a.PlainDim, a.RotaryDim)))

	latent := a.KeyNorm.Forward(compressed.Narrow(-1, 0, a.KeyRank))
	expanded := a.KeyUp.Forward(latent).Reshape(batch, tokens, -1, a.PlainDim+a.ValueDim)
	position := a.rotate(compressed.Narrow(-1, a.KeyRank, a.RotaryDim).Unsqueeze(2))
	key := tensor.Cat(-1, expanded.Narrow(-1, 0, a.PlainDim), position.Broadcast(batch, tokens, a.Heads, a.RotaryDim))
	value := expanded.Narrow(-1, a.PlainDim, a.ValueDim)

	scale := a.ScoreFactor / math.Sqrt(float64(headDim))
	mixed := tensor.Attention(query, key, value, tensor.AttentionOptions{Scale: scale})
	return a.Output.Forward(mixed.Reshape(batch, tokens, -1))
}

// rotate leaves interleaved pairs sorted into halves, which changes no product of a query and a key.
func (a *LatentAttention) rotate(heads *tensor.Tensor) *tensor.Tensor {
	if shape := heads.Shape(); a.Interleaved {
		heads = heads.Reshape(shape[0], shape[1], shape[2], -1, 2).Transpose(-1, -2).Reshape(shape...)
	}
	return a.Rotary.Forward(heads)
}
