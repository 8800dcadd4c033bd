package tensor

// CausalConv convolves each channel of t [batch, tokens, channels] with its own row of weight [channels, taps].
// The last tap meets the current token, and tokens before the first count as zero.
func (t *Tensor) CausalConv(weight *Tensor) *Tensor {
	checkFloat("CausalConv", t, weight)
	if t.Rank() != 3 || weight.Rank() != 2 || t.shape[2] != weight.shape[0] {
		panic(shapeError("CausalConv", "[batch, tokens, channels] and [channels, taps]", t.shape, weight.shape))
	}
	return Apply("CausalConv", []*Tensor{t, weight}, func(tape *Tape) (*Tensor, Rule) {
		w, x := tape.SaveFor(0, weight), tape.SaveFor(1, t)
		return convolve(t, weight, false), tape.each(
			func(grad *Tensor) *Tensor { return convolve(grad, w, true) },
			func(grad *Tensor) *Tensor { return tapGradients(x.wide(), grad.wide(), weight.shape[1]).Cast(t.dtype) })
	})
}

func convolve(x, weight *Tensor, reverse bool) *Tensor {
	result := x.emptyLike()
	x.device.backend.CausalConv(result.whole(), x.viewOf(x.layout), weight.Transpose(0, 1).whole(), reverse)
	return result
}

// tapGradients is the gradient of the weight [channels, taps].
func tapGradients(x, grad *Tensor, taps int) *Tensor {
	tokens, result := x.shape[1], x.device.Zeros(x.dtype, x.shape[2], taps)
	for back := range min(taps, tokens) {
		terms := x.Narrow(1, 0, tokens-back).Mul(grad.Narrow(1, back, tokens-back))
		result.Narrow(1, taps-1-back, 1).set(terms.Sum(0, 1).Unsqueeze(1))
		terms.Free()
	}
	return result
}
