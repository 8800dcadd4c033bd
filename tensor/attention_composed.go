package tensor

import "math"

// queryTile is how many positions' scores the composed backward pass holds at a time.
const queryTile = 32

// composedAttention is attention's backward pass for a back end that has no kernel for it. It recomputes the
// probabilities P for one tile of queries at a time, over only the keys that the tile can see. With S the scores,
//
//	dP = dOut Vᵀ    dS = P*(dP - sum(P*dP))    dQ = dS K    dK = dSᵀ Q    dV = Pᵀ dOut
//
// Its tensors are F32 or F64, and laid out as byKeyHead gives them. The queries are already scaled.
type composedAttention struct {
	attentionInputs
	options AttentionOptions
	outGrad *Tensor
	grads   attentionInputs
	future  *Tensor // the causal mask of one tile
}

func (a attentionTape) composedBackward(outGrad *Tensor) attentionInputs {
	d, dtype := outGrad.device, a.query.dtype
	tokens, kvHeads := a.key.shape[1], a.key.shape[2]
	// All the queries that read one key head become rows of one matrix.
	grouped := func(t *Tensor) *Tensor { return byKeyHead(t, kvHeads).wide().Contiguous() }

	c := composedAttention{options: a.options, outGrad: grouped(outGrad)}
	c.query, c.key, c.value = grouped(a.query).MulScalar(a.options.Scale), grouped(a.key), grouped(a.value)
	c.future = futureMask(d, min(queryTile, tokens)).Cast(c.query.dtype)
	queryGrad := d.empty(c.query.dtype, a.query.shape...)
	c.grads = attentionInputs{query: byKeyHead(queryGrad, kvHeads), key: c.key.zerosLike(), value: c.value.zerosLike()}
	if a.sinks != nil {
		c.sinks, c.grads.sinks = a.sinks.Reshape(kvHeads, 1, -1), a.sinks.zerosLike()
	}
	for start := 0; start < tokens; start += queryTile {
		c.addTile(start, min(queryTile, tokens-start))
	}

	ungrouped := func(t *Tensor) *Tensor { return t.Squeeze(3).Transpose(1, 2).Cast(dtype) }
	return attentionInputs{queryGrad.Cast(dtype), ungrouped(c.grads.key), ungrouped(c.grads.value), c.grads.sinks}
}

// byKeyHead views [batch, tokens, heads, n] as [batch, kvHeads, tokens, heads/kvHeads, n].
func byKeyHead(t *Tensor, kvHeads int) *Tensor {
	return t.Reshape(with(t.shape, 2, kvHeads, -1)...).Transpose(1, 2)
}

// asMatrices views a range of tokens of a grouped tensor as [batch*kvHeads, rows, n].
func asMatrices(t *Tensor) *Tensor { return t.Reshape(t.shape[0]*t.shape[1], -1, t.shape[4]) }

// addTile adds to the gradients what count queries from start on contribute.
func (c composedAttention) addTile(start, count int) {
	d := c.query.device
	defer d.leave(d.enter())
	firstKey := 0
	if c.options.Window > 0 {
		firstKey = max(0, start-c.options.Window+1)
	}
	queries := func(t *Tensor) *Tensor { return asMatrices(t.Narrow(2, start, count)) }
	keys := func(t *Tensor) *Tensor { return asMatrices(t.Narrow(2, firstKey, start+count-firstKey)) }

	scores := queries(c.query).MatMul(keys(c.key).Transpose(1, 2))
	var capSlope *Tensor
	if limit := c.options.SoftCap; limit > 0 {
		tanh := scores.DivScalar(limit).Tanh()
		scores, capSlope = tanh.MulScalar(limit), tanh.Mul(tanh).Affine(-1, 1)
	}
	c.mask(scores, start, count, firstKey)
	p := scores.Softmax()
	var sinkP *Tensor
	if c.sinks != nil {
		sinkP = c.shareWithSinks(p, scores)
	}

	scoreGrad := queries(c.outGrad).MatMul(keys(c.value).Transpose(1, 2))
	mean := rowDot(scores, p, scoreGrad)
	scoreGrad.update(OpSub, mean).update(OpMul, p)
	if capSlope != nil {
		scoreGrad.update(OpMul, capSlope)
	}
	if sinkP != nil {
		// A sink's dP is zero, since it has no value.
		perHead := sinkP.Mul(mean.Reshape(sinkP.shape...)).Sum(0, 2)
		c.grads.sinks.update(OpSub, perHead.Reshape(-1))
	}

	keys(c.grads.value).update(OpAdd, p.Transpose(1, 2).MatMul(queries(c.outGrad)))
	keys(c.grads.key).update(OpAdd, scoreGrad.Transpose(1, 2).MatMul(queries(c.query)))
	queryGrad := c.grads.query.Narrow(2, start, count)
	queryGrad.setAffine(scoreGrad.MatMul(keys(c.key)).Reshape(queryGrad.shape...), c.options.Scale, 0)
}

// shareWithSinks shrinks p, the softmax of the scores alone, to what the sinks leave to the keys.
// It returns the sinks' own probabilities, as [batch, kvHeads, queries, heads/kvHeads].
func (c composedAttention) shareWithSinks(p, scores *Tensor) *Tensor {
	batch, kvHeads, group := c.query.shape[0], c.query.shape[1], c.query.shape[3]
	logOdds := scores.LogSumExp().Reshape(batch, kvHeads, -1, group).Sub(c.sinks)
	p.update(OpMul, logOdds.Sigmoid().Reshape(batch*kvHeads, -1, 1))
	return logOdds.Neg().Sigmoid()
}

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

// mask hides what a tile's queries may not see among the keys from firstKey on. That
// is a triangle at the end and, under a window, its mirror image at the beginning.
func (c composedAttention) mask(scores *Tensor, start, count, firstKey int) {
	scores = scores.Reshape(scores.shape[0], count, -1, scores.shape[2])
	triangle := c.future.Narrow(0, 0, count).Narrow(1, 0, count)
	scores.Narrow(3, start-firstKey, count).update(OpAdd, triangle.Unsqueeze(1))
	window := c.options.Window
	if window == 0 || window >= start+count {
		return
	}
	absent := firstKey - (start - window + 1) // columns of the triangle that lie before token 0
	past := triangle.Transpose(0, 1).Narrow(1, absent, count-absent).Contiguous()
	scores.Narrow(3, 0, count-absent).update(OpAdd, past.Unsqueeze(1))
}
