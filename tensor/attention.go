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
	return Apply("Attention", []*Tensor{query, key, value}, func(tape *Tape) (*Tensor, Rule) {
		out := d.empty(query.dtype, with(query.shape, 3, value.shape[3])...)
		d.backend.Attention(attentionViews(query, key, value, out), options.spec(d))
		return out, attentionTape{options, tape.Save(query), tape.Save(key), tape.Save(value)}.backward
	})
}

func (o AttentionOptions) spec(d *Device) AttentionSpec {
	return AttentionSpec{Scale: o.Scale, Window: o.Window, Precision: d.precision}
}

func attentionViews(query, key, value, out *Tensor) AttentionViews {
	return AttentionViews{Q: query.whole(), K: key.whole(), V: value.whole(), Out: out.whole()}
}

func checkAttention(query, key, value *Tensor, options AttentionOptions) {
	const op = "Attention"
	checkFloat(op, query, key, value)
	q, k, v := query.shape, key.shape, value.shape
	switch {
	case len(q) != 4 || len(k) != 4 || !slices.Equal(with(q, 2), with(k, 2)) || q[2]%k[2] != 0:
		panic(shapeError(op, "a query [batch, tokens, heads, d] and a key [batch, tokens, a divisor of heads, d]", q, k))
	case len(v) != 4 || !slices.Equal(k[:3], v[:3]):
		panic(shapeError(op, "a key and a value that differ only on the last axis", k, v))
	case max(k[3], v[3]) > MaxHeadDim:
		panic(shapeError(op, fmt.Sprintf("heads of at most %d elements", MaxHeadDim), k, v))
	case options.Window < 0:
		panic(misuse(op, ErrArgument, "a window of %d keys", options.Window))
	}
}

// attentionTape holds no statistic of the forward pass. A saved log-sum-exp of large scores is too
// coarse to give probabilities that add up to one, so the backward pass takes each softmax again.
type attentionTape struct {
	AttentionOptions
	query, key, value *Tensor
}

func (a attentionTape) backward(outGrad *Tensor) []*Tensor {
	d := outGrad.device
	fused, ok := d.backend.(AttentionGradients)
	if !ok {
		return a.composedBackward(outGrad)
	}
	queryGrad, keyGrad, valueGrad := a.query.emptyLike(), a.key.emptyLike(), a.value.emptyLike()
	at := AttentionViews{Q: a.query.whole(), K: a.key.whole(), V: a.value.whole()}
	fused.AttentionBackward(at, attentionViews(queryGrad, keyGrad, valueGrad, outGrad), a.spec(d))
	return []*Tensor{queryGrad, keyGrad, valueGrad}
}

// queryTile is how many positions' scores composedBackward holds at a time.
const queryTile = 32

// composedBackward recomputes the probabilities P for one tile of queries at a time, over only the keys
// that the tile can see. With S the scores, dP = dOut·Vᵀ and dS = P*dP - P*sum(P*dP).
func (a attentionTape) composedBackward(outGrad *Tensor) []*Tensor {
	d, dtype := outGrad.device, a.query.dtype
	tokens := a.query.shape[1]
	query, key, value := a.grouped(a.query).MulScalar(a.Scale), a.grouped(a.key), a.grouped(a.value)
	outGrad = a.grouped(outGrad)
	queryGrad, keyGrad, valueGrad := d.empty(query.dtype, a.query.shape...), key.zerosLike(), value.zerosLike()
	future := futureMask(d, min(queryTile, tokens)).Cast(query.dtype)

	tile := func(start, count int) {
		defer d.leave(d.enter())
		first := 0
		if a.Window > 0 {
			first = max(0, start-a.Window+1)
		}
		queries := func(t *Tensor) *Tensor { return asMatrices(t.Narrow(2, start, count)) }
		keys := func(t *Tensor) *Tensor { return asMatrices(t.Narrow(2, first, start+count-first)) }

		p := queries(query).MatMul(keys(key).Transpose(1, 2))
		a.mask(p, future, start, count, first)
		p = p.Softmax()
		scoreGrad := queries(outGrad).MatMul(keys(value).Transpose(1, 2))
		scoreGrad.update(OpSub, rowDot(p.emptyLike(), p, scoreGrad)).update(OpMul, p)

		keys(valueGrad).update(OpAdd, p.Transpose(1, 2).MatMul(queries(outGrad)))
		keys(keyGrad).update(OpAdd, scoreGrad.Transpose(1, 2).MatMul(queries(query)))
		part := a.byKeyHead(queryGrad).Narrow(2, start, count)
		part.setAffine(scoreGrad.MatMul(keys(key)).Reshape(part.shape...), a.Scale, 0)
	}
	for start := 0; start < tokens; start += queryTile {
		tile(start, min(queryTile, tokens-start))
	}
	ungrouped := func(t *Tensor) *Tensor { return t.Squeeze(3).Transpose(1, 2).Cast(dtype) }
	return []*Tensor{queryGrad.Cast(dtype), ungrouped(keyGrad), ungrouped(valueGrad)}
}

// byKeyHead views [batch, tokens, heads, n] as [batch, kvHeads, tokens, heads/kvHeads, n].
func (a attentionTape) byKeyHead(t *Tensor) *Tensor {
	return t.Reshape(with(t.shape, 2, a.key.shape[2], -1)...).Transpose(1, 2)
}

// grouped is a wide, contiguous byKeyHead: all the queries that read one key head are then rows of one matrix.
func (a attentionTape) grouped(t *Tensor) *Tensor {
	return a.byKeyHead(t).wide().Contiguous()
}

// asMatrices views a range of tokens of a grouped tensor as [batch*kvHeads, rows, n].
func asMatrices(t *Tensor) *Tensor { return t.Reshape(t.shape[0]*t.shape[1], -1, t.shape[4]) }

// futureMask is a square that holds -Inf above its diagonal and zero elsewhere.
func futureMask(d *Device, size int) *Tensor {
	mask := make([]float32, size*size)
	for i := range mask {
		if i%size > i/size {
			mask[i] = float32(math.Inf(-1))
		}
	}
	return FromSlice(d, mask, size, size)
}

// mask hides what a tile's queries may not see among the keys from first on. That
// is a triangle at the end and, under a window, its mirror image at the beginning.
func (a attentionTape) mask(scores, future *Tensor, start, count, first int) {
	scores = scores.Reshape(scores.shape[0], count, -1, scores.shape[2])
	triangle := future.Narrow(0, 0, count).Narrow(1, 0, count)
	scores.Narrow(3, start-first, count).update(OpAdd, triangle.Unsqueeze(1))
	if a.Window == 0 || a.Window >= start+count {
		return
	}
	absent := first - (start - a.Window + 1) // columns of the triangle that lie before token 0
	past := triangle.Transpose(0, 1).Narrow(1, absent, count-absent).Contiguous()
	scores.Narrow(3, 0, count-absent).update(OpAdd, past.Unsqueeze(1))
}
