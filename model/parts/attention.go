package parts

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// OutputGate says where attention finds the logits whose sigmoid multiplies its output before o_proj.
type OutputGate uint8

// The kinds of output gate.
const (
	NoGate OutputGate = iota
	// GateProjection is a linear layer of its own, gate_proj.
	GateProjection
	// GateInQuery doubles each head of q_proj: the query, and then the gate.
	GateInQuery
)

// AttentionSpec describes causal grouped-query attention.
type AttentionSpec struct {
	Module     string
	Heads      int  `key:"num_attention_heads"`
	KVHeads    int  `key:"num_key_value_heads"`
	HeadDim    int  `key:"head_dim"`
	QKVBias    bool `key:"attention_bias"`
	OutputBias bool `key:"attention_bias"`
	// FusedQKV says that one layer, qkv_proj, gives all queries, then all keys, then all values.
	FusedQKV bool
	Gate     OutputGate
	// QueryNorm and KeyNorm, which may be nil, act before RoPE: on each head, or with NormsSpanHeads on all as one.
	QueryNorm, KeyNorm *Norm
	NormsSpanHeads     bool
	// ValueNorm, which may be nil, is weightless and acts on each head.
	ValueNorm *Norm
	// KeysAreValues says that there is no v_proj: k_proj's output, before its norm, gives the values too.
	KeysAreValues bool `key:"attention_k_eq_v"`
	Shared        SharedKeys
	RoPE          RoPE
	// Window is the sliding window, or zero for full attention.
	Window int `key:"sliding_window"`
	// ScoreScale multiplies the scores. Zero stands for 1/sqrt(HeadDim).
	ScoreScale float64 `key:"the scale of the attention scores"`
	// SoftCap, unless it is zero, turns each score s into SoftCap * tanh(s/SoftCap).
	SoftCap     float64 `key:"attn_logit_softcapping"`
	QueryGrowth QueryGrowth
	// Sinks says that each head's softmax takes one more logit, from the vector of that name.
	Sinks bool
}

// QueryGrowth multiplies a query by 1 + Rate * ln(1 + floor(position / Period)). The zero value does nothing.
type QueryGrowth struct {
	Rate   float64 `key:"llama_4_scaling_beta"`
	Period int     `key:"original_max_position_embeddings"`
}

func (g QueryGrowth) apply(query *tensor.Tensor) *tensor.Tensor {
	tokens := query.Dim(1)
	if g.Rate == 0 || tokens <= g.Period {
		return query
	}
	factors := make([]float32, tokens)
	for position := range factors {
		factors[position] = float32(1 + g.Rate*math.Log1p(float64(position/g.Period)))
	}
	return query.Mul(tensor.FromSlice(query.Device(), factors, tokens, 1, 1))
}

// widths returns the numbers of rows that give the queries, with their gates, and the keys.
func (s AttentionSpec) widths() (query, key int) {
	query = s.Heads * s.HeadDim
	if s.Gate == GateInQuery {
		query *= 2
	}
	return query, s.KVHeads * s.HeadDim
}

// projections returns the layers that give the queries, keys and values. The values are the last rows of the last.
func (s AttentionSpec) projections(block Path) []Linear {
	at := block.Child(s.Module)
	query, key := s.widths()
	if s.FusedQKV {
		return []Linear{at.Linear("qkv_proj", query+2*key, at.Hidden, s.QKVBias)}
	}
	projections := []Linear{
		at.Linear("q_proj", query, at.Hidden, s.QKVBias),
		at.Linear("k_proj", key, at.Hidden, s.QKVBias),
		at.Linear("v_proj", key, at.Hidden, s.QKVBias),
	}
	switch {
	case s.Shared.Takes:
		projections[0].Fused = ""
		return projections[:1]
	case s.KeysAreValues:
		return projections[:2]
	}
	return projections
}

func (s AttentionSpec) gate(block Path) Linear {
	gate := block.Child(s.Module).Linear("gate_proj", s.Heads*s.HeadDim, block.Hidden, false)
	gate.Fused = "" // it shares only its name with an MLP's gate
	return gate
}

func (s AttentionSpec) output(block Path) Linear {
	return block.Child(s.Module).Linear("o_proj", block.Hidden, s.Heads*s.HeadDim, s.OutputBias)
}

func (s AttentionSpec) headNorms(block Path) (query, key *Norm) {
	at := block.Child(s.Module)
	if s.NormsSpanHeads {
		return at.Norm(s.QueryNorm, s.Heads*s.HeadDim), at.Norm(s.KeyNorm, s.KVHeads*s.HeadDim)
	}
	return at.Norm(s.QueryNorm, s.HeadDim), at.Norm(s.KeyNorm, s.HeadDim)
}

func (s AttentionSpec) sinks(block Path) Parameter {
	return block.Child(s.Module).Vector("sinks", s.Heads)
}

// Kind implements Branch.
func (AttentionSpec) Kind() string { return "attention" }

// Mappings implements Branch.
func (s AttentionSpec) Mappings(block Path, pre *Norm) []Mapping {
	readers, output := s.projections(block), s.output(block)
	mixed := Mapping{Consumers: []Linear{output}, Expert: AllTokens}
	// Where heads share values, one row of the value feeds several of the output's columns, so no scale can be folded.
	// Nor can one be where a norm would undo it, or where the values have other readers.
	isOwn := s.ValueNorm == nil && !s.KeysAreValues && s.Shared == SharedKeys{}
	if value := readers[len(readers)-1]; s.KVHeads == s.Heads && isOwn {
		mixed.Producer, mixed.FirstRow = &value, value.Outputs-output.Inputs
	}
	if s.Gate == GateProjection {
		readers = append(readers, s.gate(block))
	}
	return []Mapping{afterNorm(pre, readers...), mixed}
}

// Vectors implements Branch.
func (s AttentionSpec) Vectors(block Path) []Parameter {
	vectors := weightsOf(s.headNorms(block))
	if s.Sinks {
		vectors = append(vectors, s.sinks(block))
	}
	return vectors
}

// Cost implements Branch.
func (s AttentionSpec) Cost(_ Path, tokens int) Cost {
	return attentionCost(s.Heads, s.HeadDim, s.HeadDim, s.Window, tokens)
}

// Build implements Branch.
func (s AttentionSpec) Build(block Path, b *Builder) Layer {
	queryNorm, keyNorm := s.headNorms(block)
	a := &Attention{
		AttentionSpec: s, QueryNorm: b.Norm(queryNorm), KeyNorm: b.Norm(keyNorm), Rotary: b.Rotary(s.RoPE),
		ValueNorm: b.Norm(s.ValueNorm), carrier: b.carrier,
		Options: tensor.AttentionOptions{Window: s.Window, Scale: s.ScoreScale, SoftCap: s.SoftCap},
	}
	if projections := s.projections(block); s.FusedQKV {
		b.Linear(&a.QKV, projections[0])
	} else {
		for i, into := range []*Layer{&a.Query, &a.Key, &a.Value}[:len(projections)] {
			b.Linear(into, projections[i])
		}
	}
	if s.Gate == GateProjection {
		b.Linear(&a.GateLogits, s.gate(block))
	}
	if s.Sinks {
		a.Options.Sinks = b.weights.Vector(s.sinks(block))
	}
	b.Linear(&a.Output, s.output(block))
	return a
}

// Attention runs an AttentionSpec. It has either QKV, or Query and any Key and Value that it needs.
type Attention struct {
	AttentionSpec
	QKV, Query, Key, Value                Layer
	GateLogits, Output                    Layer
	QueryNorm, KeyNorm, ValueNorm, Rotary Layer
	Options                               tensor.AttentionOptions

	carrier *carrier
}

// Forward attends within each window of the batch.
func (a *Attention) Forward(x *tensor.Tensor) *tensor.Tensor {
	batch, tokens := x.Dim(0), x.Dim(1)
	query, key, value := a.project(x)
	var gate *tensor.Tensor
	switch a.Gate {
	case GateInQuery:
		halves := query.Reshape(batch, tokens, a.Heads, -1).Chunk(-1, 2)
		query, gate = halves[0], halves[1]
	case GateProjection:
		gate = a.heads(a.GateLogits.Forward(x))
	}
	query = a.QueryGrowth.apply(a.Rotary.Forward(a.normalize(a.QueryNorm, query)))
	if a.Shared.Takes {
		key, value = a.takeKeys()
	} else {
		key, value = a.Rotary.Forward(a.normalize(a.KeyNorm, key)), a.ValueNorm.Forward(a.heads(value))
	}
	if a.Shared.Gives {
		a.giveKeys(key, value)
	}
	mixed := tensor.Attention(query, key, value, a.Options)
	if gate != nil {
		mixed = mixed.Mul(gate.Sigmoid())
	}
	return a.Output.Forward(mixed.Reshape(batch, tokens, -1))
}

func (a *Attention) project(x *tensor.Tensor) (query, key, value *tensor.Tensor) {
	switch {
	case a.Shared.Takes:
		return a.Query.Forward(x), nil, nil
	case a.KeysAreValues:
		query, key = a.Query.Forward(x), a.Key.Forward(x)
		return query, key, key
	case !a.FusedQKV:
		return a.Query.Forward(x), a.Key.Forward(x), a.Value.Forward(x)
	}
	all := a.QKV.Forward(x)
	queries, keys := a.widths()
	return all.Narrow(-1, 0, queries), all.Narrow(-1, queries, keys), all.Narrow(-1, queries+keys, keys)
}

// heads reshapes to [batch, tokens, heads, HeadDim].
func (a *Attention) heads(x *tensor.Tensor) *tensor.Tensor {
	return x.Reshape(x.Dim(0), x.Dim(1), -1, a.HeadDim)
}

func (a *Attention) normalize(norm Layer, x *tensor.Tensor) *tensor.Tensor {
	if a.NormsSpanHeads {
		return a.heads(norm.Forward(x))
	}
	return norm.Forward(a.heads(x))
}
