package parts

import "github.com/requant-project/requant/tensor"

// AttentionSpec describes causal grouped-query attention with rotary positions.
type AttentionSpec struct {
	Module     string
	Heads      int  `key:"num_attention_heads"`
	KVHeads    int  `key:"num_key_value_heads"`
	HeadDim    int  `key:"head_dim"`
	QKVBias    bool `key:"attention_bias"`
	OutputBias bool `key:"attention_bias"`
	// QueryNorm and KeyNorm act on each head before it is rotated. Both or neither are nil.
	QueryNorm, KeyNorm *Norm
	RoPE               RoPE
	// Window is the sliding window, or zero for full attention.
	Window int `key:"sliding_window"`
	// ScoreScale multiplies the scores. Zero stands for 1/sqrt(HeadDim).
	ScoreScale float64 `key:"the scale of the attention scores"`
}

func (s AttentionSpec) linears(block Path) (query, key, value, output Linear) {
	at, queryWidth, keyWidth := block.Child(s.Module), s.Heads*s.HeadDim, s.KVHeads*s.HeadDim
	return at.Linear("q_proj", queryWidth, at.Hidden, s.QKVBias),
		at.Linear("k_proj", keyWidth, at.Hidden, s.QKVBias),
		at.Linear("v_proj", keyWidth, at.Hidden, s.QKVBias),
		at.Linear("o_proj", at.Hidden, queryWidth, s.OutputBias)
}

func (s AttentionSpec) headNorm(block Path, norm *Norm) Norm {
	return block.Child(s.Module).Norm(*norm, s.HeadDim)
}

// Kind implements Branch.
func (AttentionSpec) Kind() string { return "attention" }

// Mappings implements Branch.
func (s AttentionSpec) Mappings(block Path, pre Norm) []Mapping {
	query, key, value, output := s.linears(block)
	mixed := Mapping{Consumers: []Linear{output}, Expert: AllTokens}
	// Where heads share values, one row of the value feeds several of the output's columns, so no scale can be folded.
	if value.Outputs == output.Inputs {
		mixed.Producer = &value
	}
	return []Mapping{afterNorm(pre, query, key, value), mixed}
}

// Vectors implements Branch.
func (s AttentionSpec) Vectors(block Path) []Parameter {
	if s.QueryNorm == nil {
		return nil
	}
	return []Parameter{s.headNorm(block, s.QueryNorm).Parameter(), s.headNorm(block, s.KeyNorm).Parameter()}
}

// Cost implements Branch.
func (s AttentionSpec) Cost(_ Path, tokens int) Cost {
	return attentionCost(s.Heads, s.HeadDim, s.HeadDim, s.Window, tokens)
}

// Build implements Branch.
func (s AttentionSpec) Build(block Path, b *Builder) Layer {
	a := &Attention{HeadDim: s.HeadDim, Rotary: b.Rotary(s.RoPE)}
	a.Options = tensor.AttentionOptions{Window: s.Window, Scale: s.ScoreScale}
	if s.QueryNorm != nil {
		a.QueryNorm, a.KeyNorm = b.Norm(s.headNorm(block, s.QueryNorm)), b.Norm(s.headNorm(block, s.KeyNorm))
	}
	query, key, value, output := s.linears(block)
	b.Linear(&a.Query, query)
	b.Linear(&a.Key, key)
	b.Linear(&a.Value, value)
	b.Linear(&a.Output, output)
	return a
}

// Attention runs an AttentionSpec.
type Attention struct {
	Query, Key, Value, Output  Layer
	QueryNorm, KeyNorm, Rotary Layer
	HeadDim                    int
	Options                    tensor.AttentionOptions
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
	mixed := tensor.Attention(a.Rotary.Forward(query), a.Rotary.Forward(key), value, a.Options)
	return a.Output.Forward(mixed.Reshape(batch, tokens, -1))
}
