package tensor

import (
	"fmt"
	"slices"
)

// GatedDeltaRule is the linear attention of Gated DeltaNet. Each head has a state S [d, dv] that starts at zero.
// For each token in turn:
//
//	S = exp(logDecay) * S
//	S = S + key ⊗ beta * (value - Sᵀ key)
//	output = Sᵀ query
//
// query and key are [batch, tokens, keyHeads, d], value and the result [batch, tokens, heads, dv], and
// logDecay and beta [batch, tokens, heads]. Consecutive heads share a key head. logDecay must not be positive.
func GatedDeltaRule(query, key, value, logDecay, beta *Tensor) *Tensor {
	return applyScan("GatedDeltaRule", true, query, key, value, logDecay, beta)
}

// Mamba2Scan is the selective scan of Mamba-2, without its skip connection. It is GatedDeltaRule without the
// correction: a token adds b ⊗ step * x to the state, and reads it with c. The shapes are the same.
func Mamba2Scan(c, b, x, logDecay, step *Tensor) *Tensor {
	return applyScan("Mamba2Scan", false, c, b, x, logDecay, step)
}

func applyScan(op string, delta bool, query, key, value, logDecay, rate *Tensor) *Tensor {
	checkScan(op, query, key, value, logDecay, rate)
	return Apply(op, []*Tensor{query, key, value, logDecay, rate}, func(tape *Tape) (*Tensor, Rule) {
		decay := logDecay.wide().Exp()
		out := scan(query.wide(), key.wide(), value.wide(), decay, rate.wide(), ScanSpec{Delta: delta})
		saved := scanTape{delta, tape.Save(query), tape.Save(key), tape.Save(value), tape.Save(decay), tape.Save(rate)}
		return out.Cast(value.dtype), saved.backward
	})
}

func checkScan(op string, query, key, value, logDecay, rate *Tensor) {
	checkFloat(op, query, key, value, logDecay, rate)
	checkSameShape(op, query, key)
	checkSameShape(op, logDecay, rate)
	k, v := key.shape, value.shape
	switch {
	case len(k) != 4 || len(v) != 4 || !slices.Equal(k[:2], v[:2]) || v[2]%k[2] != 0:
		panic(shapeError(op, "keys [batch, tokens, a divisor of heads, d] and values [batch, tokens, heads, dv]", k, v))
	case !slices.Equal(rate.shape, v[:3]):
		panic(shapeError(op, "a value [batch, tokens, heads, dv] and decays [batch, tokens, heads]", v, rate.shape))
	case max(k[3], v[3]) > MaxScanDim:
		panic(shapeError(op, fmt.Sprintf("heads of at most %d elements", MaxScanDim), k, v))
	}
}

// scan runs the back end's kernel on wide tensors.
func scan(query, key, value, decay, rate *Tensor, spec ScanSpec) *Tensor {
	view := func(t *Tensor) View { return t.viewOf(t.layout) }
	out := value.device.empty(value.dtype, with(value.shape, 2, decay.shape[2])...)
	value.device.backend.Scan(ScanViews{
		Q: view(query), K: view(key), V: view(value), Decay: view(decay), Rate: view(rate), Out: view(out),
	}, spec)
	return out
}

// scanTape holds the inputs and no state. The backward pass is made of more scans, forward and in reverse.
type scanTape struct {
	delta                          bool
	query, key, value, decay, rate *Tensor
}

// backward differentiates the scan in its unrolled form. With D[t,j] the product of the decays after token j up
// to token t, and u[j] what token j writes:
//
//	output[t] = sum over j <= t of D[t,j] (query[t]·key[j]) u[j]
//	u[t] = rate[t] * (value[t] - sum over j < t of D[t,j] (key[t]·key[j]) u[j])
//
// Only the delta rule has the second sum. Each gradient is a sum of the same form, over earlier or later tokens.
func (s scanTape) backward(outGrad *Tensor) []*Tensor {
	dtype, outGrad := outGrad.dtype, outGrad.wide()
	query, key, value, rate := s.query.wide(), s.key.wide(), s.value.wide(), s.rate.wide()
	ones, tokens := rate.scalar(1).Broadcast(rate.shape...), rate.shape[1]
	// Going backward, the decay that leads to a token is that of the token after it.
	nextDecay := s.decay.Pad(1, 0, 1).Narrow(1, 1, tokens)
	earlier := func(q, k, v *Tensor) *Tensor { return scan(q, k, v, s.decay, ones, ScanSpec{Exclusive: true}) }
	later := func(q, k, v *Tensor) *Tensor {
		return scan(q, k, v, nextDecay, ones, ScanSpec{Exclusive: true, Reverse: true})
	}

	residual, writeGrad := value, scan(key, query, outGrad, nextDecay, ones, ScanSpec{Reverse: true})
	if s.delta {
		residual = deltaResidual(key, value, s.decay, rate, false)
		writeGrad = deltaResidual(key, writeGrad, nextDecay, rate, true)
	}
	scratch := value.emptyLike()
	rateGrad, ownWeight := rowDot(scratch, writeGrad, residual).Squeeze(-1), rowDot(scratch, outGrad, residual)
	ownWeight.update(OpMul, rate.Unsqueeze(-1))
	valueGrad := writeGrad.update(OpMul, rate.Unsqueeze(-1))
	written := scratch.setBinary(OpMul, residual, rate.Unsqueeze(-1))

	// A term with D[t,j] pulls the summed log decay up at t and down at j. A token's term with itself would cancel
	// there, and is added to the gradients only afterwards: under a strong decay its rounding would swamp the rest.
	queryGrad, keyGrad := s.byKeyHead(earlier(outGrad, written, key)), s.byKeyHead(later(written, outGrad, query))
	groupQuery, groupKey, terms := query.Unsqueeze(3), key.Unsqueeze(3), queryGrad.emptyLike()
	pull := rowDot(terms, queryGrad, groupQuery).update(OpSub, rowDot(terms, keyGrad, groupKey))
	if s.delta {
		reads, writes := s.byKeyHead(earlier(valueGrad, written, key)), s.byKeyHead(later(written, valueGrad, key))
		pull.update(OpSub, rowDot(terms, terms.setBinary(OpSub, reads, writes), groupKey))
		keyGrad.update(OpSub, reads).update(OpSub, writes)
	}
	// The pulls add up to zero but for rounding, whose mean is taken out so that it does not build up over the tokens.
	pull.update(OpSub, pull.Mean(1).Unsqueeze(1))
	logDecayGrad := sumsBefore(pull.Reshape(rate.shape...)).Neg()

	ownWeight = s.byKeyHead(ownWeight).Sum(3)
	return []*Tensor{
		ownWeight.Mul(key).update(OpAdd, queryGrad.Sum(3)).Cast(dtype),
		ownWeight.Mul(query).update(OpAdd, keyGrad.Sum(3)).Cast(dtype),
		valueGrad.Cast(dtype),
		logDecayGrad.Cast(dtype),
		rateGrad.Cast(dtype),
	}
}

// byKeyHead views [batch, tokens, heads, n] as [batch, tokens, keyHeads, heads/keyHeads, n].
func (s scanTape) byKeyHead(t *Tensor) *Tensor {
	return t.Reshape(with(t.shape, 2, s.key.shape[2], -1)...)
}

// deltaResidual is each value less what the delta rule's state predicts for its key.
func deltaResidual(key, value, decay, rate *Tensor, reverse bool) *Tensor {
	predicted := scan(key, key, value, decay, rate, ScanSpec{Delta: true, Exclusive: true, Reverse: reverse})
	return predicted.setBinary(OpSub, value, predicted)
}

// sumsBefore is the exclusive cumulative sum of [batch, tokens, n] over the tokens: a scan whose other inputs are 1.
func sumsBefore(t *Tensor) *Tensor {
	ones := t.scalar(1).Broadcast(t.shape[0], t.shape[1], 1)
	return scan(ones.Unsqueeze(3), ones.Unsqueeze(3), t.Unsqueeze(2), ones, ones, ScanSpec{Exclusive: true}).Squeeze(2)
}
