package model

import (
	"cmp"
	"math"

	"github.com/requant-project/requant/tensor"
)

// latentNormEpsilon serves the norms inside latent attention, whatever rms_norm_eps says.
const latentNormEpsilon = 1e-6

// Latent holds the settings of multi-head latent attention, whose keys and values, and
// often queries, pass through a narrow, normalized vector.
type Latent struct {
	// QueryRank and KeyRank are those vectors' widths. With no QueryRank, queries come straight from the input.
	QueryRank, KeyRank int
	// A query or key head is PlainDim elements without position, and then RotaryDim with.
	PlainDim, RotaryDim, ValueDim int
	// Interleaved rotates neighbours together, not halves.
	Interleaved bool
	// Sharpness multiplies the scores.
	Sharpness float64
}

func (l *Latent) check() error {
	switch {
	case l == nil:
		return nil
	case l.RotaryDim%2 != 0:
		return refuseConfig("qk_rope_head_dim is %d, but must be even", l.RotaryDim)
	case l.ValueDim > tensor.MaxHeadDim:
		return unsupported("v_head_dim %d (the most is %d)", l.ValueDim, tensor.MaxHeadDim)
	case !(l.Sharpness > 0) || math.IsInf(l.Sharpness, 0):
		return refuseConfig("mscale_all_dim multiplies the attention scores by %v", l.Sharpness)
	}
	return cmp.Or(
		checkSize("q_lora_rank", cmp.Or(l.QueryRank, 1), maxWidth),
		checkSize("kv_lora_rank", l.KeyRank, maxWidth),
		checkSize("qk_nope_head_dim", l.PlainDim, maxWidth),
		checkSize("qk_rope_head_dim", l.RotaryDim, maxWidth),
		checkSize("v_head_dim", l.ValueDim, maxWidth),
	)
}

// LatentAttention is causal multi-head latent attention.
type LatentAttention struct {
	Latent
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

	expanded := a.KeyUp.Forward(a.KeyNorm.Forward(compressed.Narrow(-1, 0, a.KeyRank))).Reshape(batch, tokens, -1, a.PlainDim+a.ValueDim)
	position := a.rotate(compressed.Narrow(-1, a.KeyRank, a.RotaryDim).Unsqueeze(2)).Broadcast(batch, tokens, query.Dim(2), a.RotaryDim)
	key, value := tensor.Cat(-1, expanded.Narrow(-1, 0, a.PlainDim), position), expanded.Narrow(-1, a.PlainDim, a.ValueDim)

	mixed := tensor.Attention(query, key, value, tensor.AttentionOptions{Scale: a.Sharpness / math.Sqrt(float64(headDim))})
	return a.Output.Forward(mixed.Reshape(batch, tokens, -1))
}

// rotate leaves interleaved pairs sorted into halves, which changes no product of a query and a key.
func (a *LatentAttention) rotate(heads *tensor.Tensor) *tensor.Tensor {
	if shape := heads.Shape(); a.Interleaved {
		heads = heads.Reshape(shape[0], shape[1], shape[2], -1, 2).Transpose(-1, -2).Reshape(shape...)
	}
	return a.Rotary.Forward(heads)
}

// latentLayout is the branch that builds a LatentAttention. queryDown and queryNorm may have no name.
type latentLayout struct {
	queryDown, query, keyDown, keyUp, output Linear
	queryNorm, keyNorm                       Parameter
}

func (c *Config) latentLayout(at path) *latentLayout {
	sizes := c.Latent
	l := &latentLayout{
		query:   at.linear("q_proj", c.Heads*c.HeadDim, c.Hidden, false),
		keyDown: at.linear("kv_a_proj_with_mqa", sizes.KeyRank+sizes.RotaryDim, c.Hidden, c.QKVBias),
		keyNorm: at.norm("kv_a_layernorm", sizes.KeyRank),
		keyUp:   at.linear("kv_b_proj", c.Heads*(sizes.PlainDim+sizes.ValueDim), sizes.KeyRank, false),
		output:  at.linear("o_proj", c.Hidden, c.Heads*sizes.ValueDim, c.OutputBias),
	}
	if sizes.QueryRank == 0 {
		l.query.Fused, l.keyDown.Fused = "", ""
		return l
	}
	l.queryDown = at.linear("q_a_proj", sizes.QueryRank, c.Hidden, c.QKVBias)
	l.queryNorm = at.norm("q_a_layernorm", sizes.QueryRank)
	l.query = at.linear("q_b_proj", c.Heads*c.HeadDim, sizes.QueryRank, false)
	return l
}

func (l *latentLayout) vectors() []Parameter { return []Parameter{l.queryNorm, l.keyNorm} }

func (l *latentLayout) mappings(norm Parameter) []Mapping {
	first := []Mapping{afterNorm(norm, l.query, l.keyDown)}
	if l.queryDown.Module != "" {
		first = []Mapping{afterNorm(norm, l.queryDown, l.keyDown), afterNorm(l.queryNorm, l.query)}
	}
	return append(first, afterNorm(l.keyNorm, l.keyUp), Mapping{Consumers: []Linear{l.output}, Expert: AllTokens})
}

func (l *latentLayout) build(b *builder) Layer {
	a := &LatentAttention{Latent: *b.Latent, KeyNorm: b.norm(l.keyNorm, latentNormEpsilon), Rotary: LayerFunc(b.rotate)}
	if a.QueryRank > 0 {
		a.QueryNorm = b.norm(l.queryNorm, latentNormEpsilon)
		b.linear(&a.QueryDown, l.queryDown)
	}
	b.linear(&a.Query, l.query)
	b.linear(&a.KeyDown, l.keyDown)
	b.linear(&a.KeyUp, l.keyUp)
	b.linear(&a.Output, l.output)
	return a
}
