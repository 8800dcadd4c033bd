package tensor

import (
	"fmt"
	"math"
	"slices"
)

// AttentionOptions adjust Attention. The zero value is plain causal attention.
type AttentionOptions struct {
	// Scale multiplies the scores. Zero means 1/sqrt(d).
	Scale float64
	// Window, if positive, lets a query see only that many keys, its own included.
	Window int
	// SoftCap, if positive, turns each scaled score s into SoftCap * tanh(s / SoftCap).
	SoftCap float64
	// Sinks, if set, is a vector [heads] of any float dtype. Each head's softmax takes its sink as one more logit,
	// neither scaled nor capped. A sink has no value, so the keys' probabilities add up to less than one.
	Sinks *Tensor
}

// Attention is causal grouped-query attention of query [batch, tokens, heads, d] over key
// [batch, tokens, kvHeads, d] and value [batch, tokens, kvHeads, dv]. It returns
// [batch, tokens, heads, dv]. Memory grows linearly with tokens, in the backward pass too.
func Attention(query, key, value *Tensor, options AttentionOptions) *Tensor {
	checkAttention(query, key, value, options)
	d := query.device
	if options.Scale == 0 {
		options.Scale = 1 / math.Sqrt(float64(query.shape[3]))
	}
	inputs := []*Tensor{query, key, value}
	if options.Sinks != nil {
		inputs = append(inputs, options.Sinks)
	}
	return Apply("Attention", inputs, func(tape *Tape) (*Tensor, Rule) {
		in := attentionInputs{query: query, key: key, value: value}
		saved := attentionInputs{query: tape.Save(query), key: tape.Save(key), value: tape.Save(value)}
		if options.Sinks != nil {
			in.sinks = options.Sinks.Cast(wideType(query.dtype))
			saved.sinks = tape.Save(in.sinks)
		}
		out := d.empty(query.dtype, with(query.shape, 3, value.shape[3])...)
		d.backend.Attention(in.views(out), options.spec(d))
		return out, attentionTape{saved, options}.backward
	})
}

func (o AttentionOptions) spec(d *Device) AttentionSpec {
	return AttentionSpec{Scale: o.Scale, Window: o.Window, SoftCap: o.SoftCap, Precision: d.precision}
}

// attentionInputs are attention's inputs, or their gradients. sinks is F32 or F64, and may be nil.
type attentionInputs struct{ query, key, value, sinks *Tensor }

// views hands the inputs to a kernel, along with out unless that is nil.
func (in attentionInputs) views(out *Tensor) AttentionViews {
	views := AttentionViews{Q: in.query.whole(), K: in.key.whole(), V: in.value.whole()}
	if out != nil {
		views.Out = out.whole()
	}
	if in.sinks != nil {
		sinks := in.sinks.whole()
		views.Sinks = &sinks
	}
	return views
}

func checkAttention(query, key, value *Tensor, options AttentionOptions) {
	const op = "Attention"
	checkFloat(op, query, key, value)
	q, k, v := query.shape, key.shape, value.shape
	switch {
	case len(q) != 4 || len(k) != 4 || !slices.Equal(with(q, 2), with(k, 2)) || q[2]%k[2] != 0:
		const want = "a query [batch, tokens, heads, d] and a key [batch, tokens, a divisor of heads, d]"
		panic(shapeError(op, want, q, k))
	case len(v) != 4 || !slices.Equal(k[:3], v[:3]):
		panic(shapeError(op, "a key and a value that differ only on the last axis", k, v))
	case max(k[3], v[3]) > MaxHeadDim:
		panic(shapeError(op, fmt.Sprintf("heads of at most %d elements", MaxHeadDim), k, v))
	case options.Window < 0:
		panic(misuse(op, ErrArgument, "a window of %d keys", options.Window))
	case !(options.SoftCap >= 0 && options.SoftCap <= math.MaxFloat32):
		panic(misuse(op, ErrArgument, "a soft cap of %g", options.SoftCap))
	}
	if sinks := options.Sinks; sinks != nil {
		checkFloat(op, sinks)
		if !slices.Equal(sinks.shape, q[2:3]) {
			panic(shapeError(op, "a query [batch, tokens, heads, d] and sinks [heads]", q, sinks.shape))
		}
	}
}

// attentionTape holds no statistic of the forward pass. A saved log-sum-exp of large scores is too
// coarse to give probabilities that add up to one, so the backward pass takes each softmax again.
type attentionTape struct {
	attentionInputs
	options AttentionOptions
}

func (a attentionTape) backward(outGrad *Tensor) []*Tensor {
	var grads attentionInputs
	if kernel, ok := outGrad.device.backend.(AttentionGradients); ok {
		grads = a.fusedBackward(kernel, outGrad)
	} else {
		grads = a.composedBackward(outGrad)
	}
	result := []*Tensor{grads.query, grads.key, grads.value}
	if a.sinks != nil {
		result = append(result, grads.sinks.Cast(a.options.Sinks.dtype))
	}
	return result
}

func (a attentionTape) fusedBackward(kernel AttentionGradients, outGrad *Tensor) attentionInputs {
	grads := attentionInputs{query: a.query.emptyLike(), key: a.key.emptyLike(), value: a.value.emptyLike()}
	if a.sinks != nil {
		grads.sinks = a.sinks.emptyLike()
	}
	kernel.AttentionBackward(a.views(nil), grads.views(outGrad), a.options.spec(outGrad.device))
	return grads
}
