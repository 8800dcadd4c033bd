package model

import "github.com/requant-project/requant/tensor"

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

// attentionLayout is the branch that builds an Attention. A norm that the family lacks has no name.
type attentionLayout struct {
	query, key, value, output Linear
	queryNorm, keyNorm        Parameter
}

func (c *Config) attentionLayout(at path) *attentionLayout {
	queryWidth, keyWidth := c.Heads*c.HeadDim, c.KVHeads*c.HeadDim
	l := &attentionLayout{
		query:  at.linear("q_proj", queryWidth, c.Hidden, c.QKVBias),
		key:    at.linear("k_proj", keyWidth, c.Hidden, c.QKVBias),
		value:  at.linear("v_proj", keyWidth, c.Hidden, c.QKVBias),
		output: at.linear("o_proj", c.Hidden, queryWidth, c.OutputBias),
	}
	if c.QKNorm {
		l.queryNorm, l.keyNorm = at.norm("q_norm", c.HeadDim), at.norm("k_norm", c.HeadDim)
	}
	return l
}

func (l *attentionLayout) vectors() []Parameter { return []Parameter{l.queryNorm, l.keyNorm} }

func (l *attentionLayout) mappings(norm Parameter) []Mapping {
	mixed := Mapping{Consumers: []Linear{l.output}, Expert: AllTokens}
	// Where heads share values, one row of the value feeds several of the output's columns.
	if l.value.Outputs == l.output.Inputs {
		mixed.Producer = &l.value
	}
	return []Mapping{afterNorm(norm, l.query, l.key, l.value), mixed}
}

func (l *attentionLayout) build(b *builder) Layer {
	a := &Attention{HeadDim: b.HeadDim, Window: b.Windows[l.query.Layer], Rotary: LayerFunc(b.rotate)}
	if b.QKNorm {
		a.QueryNorm, a.KeyNorm = b.norm(l.queryNorm, b.NormEpsilon), b.norm(l.keyNorm, b.NormEpsilon)
	}
	b.linear(&a.Query, l.query)
	b.linear(&a.Key, l.key)
	b.linear(&a.Value, l.value)
	b.linear(&a.Output, l.output)
	return a
}

// rotaryTables are the cosines and sines of a window's positions.
type rotaryTables struct{ cos, sin []float32 }

// rotate keeps the tables of the last window length, which nearly every call shares.
func (c *Config) rotate(x *tensor.Tensor) *tensor.Tensor {
	dev, tokens, pairs := x.Device(), x.Dim(1), x.Dim(3)/2
	tables := c.lastTables.Load()
	if tables == nil || len(tables.cos) != tokens*pairs {
		tables = &rotaryTables{}
		tables.cos, tables.sin = c.RoPE.Tables(tokens, 2*pairs)
		c.lastTables.Store(tables)
	}
	return x.RoPE(tensor.FromSlice(dev, tables.cos, tokens, pairs), tensor.FromSlice(dev, tables.sin, tokens, pairs))
}
