package tensor

import "slices"

// RMSNorm returns t / sqrt(mean(t²) + epsilon) * weight along the last axis.
// weight is a vector of any float dtype, and is cast to t's.
func (t *Tensor) RMSNorm(weight *Tensor, epsilon float64) *Tensor {
	checkFloat("RMSNorm", t)
	checkFloat("RMSNorm", weight)
	if t.Rank() < 1 || !slices.Equal(weight.shape, t.shape[t.Rank()-1:]) {
		panic(shapeError("RMSNorm", "[..., n] and a weight [n]", t.shape, weight.shape))
	}
	width := t.Dim(-1)
	return Apply("RMSNorm", []*Tensor{t, weight}, func(tape *Tape) (*Tensor, Rule) {
		result, cast := t.emptyLike(), weight.Cast(t.dtype)
		t.device.backend.RMSNorm(result.rows(), t.rows(), cast.dense(width), epsilon)
		input, gain := tape.Save(t), tape.SaveFor(0, cast)
		return result, func(grad *Tensor) []*Tensor {
			x, grads := input.wide(), make([]*Tensor, 2)
			scratch := x.emptyLike()
			square := rowDot(scratch, x, x).Affine(1/float64(width), epsilon)
			scaled := grad.wide().Div(square.Sqrt())
			if tape.Needs(1) {
				grads[1] = scratch.setBinary(OpMul, scaled, x).sumTo(weight.shape).Cast(weight.dtype)
				scratch = x.emptyLike() // the sum of a single row is a view of it
			}
			if tape.Needs(0) {
				// Normalizing takes out the part of the gradient that lies along x.
				scaled.update(OpMul, gain.wide())
				along := rowDot(scratch, scaled, x).update(OpDiv, square.MulScalar(float64(width)))
				grads[0] = scaled.update(OpSub, scratch.setBinary(OpMul, x, along)).Cast(t.dtype)
			}
			return grads
		}
	})
}

// SwiGLU returns silu(t) * up, where t is the gate.
func (t *Tensor) SwiGLU(up *Tensor) *Tensor {
	checkFloat("SwiGLU", t, up)
	checkSameShape("SwiGLU", t, up)
	shape := []int{1, 1}
	if t.Rank() > 0 {
		shape = []int{t.Len() / t.Dim(-1), t.Dim(-1)}
	}
	return Apply("SwiGLU", []*Tensor{t, up}, func(tape *Tape) (*Tensor, Rule) {
		result := t.emptyLike()
		t.device.backend.SwiGLU(result.dense(shape...), t.dense(shape...), up.dense(shape...))
		savedGate, savedUp := tape.Save(t), tape.SaveFor(0, up)
		return result, func(grad *Tensor) []*Tensor {
			gate, grad := savedGate.wide(), grad.wide()
			upGrad := gate.SwiGLU(grad)
			var gateGrad *Tensor
			if tape.Needs(0) {
				gateGrad = grad.Mul(savedUp.wide()).update(OpSiLUSlope, gate).Cast(t.dtype)
			}
			return []*Tensor{gateGrad, upGrad.Cast(t.dtype)}
		}
	})
}

// GeGLU returns gelu(t) * up, where t is the gate and GELU has its tanh form.
func (t *Tensor) GeGLU(up *Tensor) *Tensor {
	checkFloat("GeGLU", t, up)
	checkSameShape("GeGLU", t, up)
	return Apply("GeGLU", []*Tensor{t, up}, func(tape *Tape) (*Tensor, Rule) {
		savedGate, savedUp := tape.Save(t), tape.SaveFor(0, up)
		gateGrad := func(grad *Tensor) *Tensor {
			return grad.wide().Mul(savedUp.wide()).update(OpGeGLUSlope, savedGate.wide()).Cast(t.dtype)
		}
		upGrad := func(grad *Tensor) *Tensor { return savedGate.GeGLU(grad) }
		return t.emptyLike().setBinary(OpGeGLU, up, t), tape.each(gateGrad, upGrad)
	})
}

// Softmax turns the last axis into probabilities.
func (t *Tensor) Softmax() *Tensor {
	checkFloat("Softmax", t)
	t.axis("Softmax", -1)
	return t.applyUnary("Softmax", func(tape *Tape) (*Tensor, gradientOf) {
		result := t.emptyLike()
		t.device.backend.Softmax(result.rows(), t.rows())
		saved := tape.Save(result)
		return result, func(grad *Tensor) *Tensor {
			y, grad := saved.wide(), grad.wide()
			scratch := y.emptyLike()
			return scratch.setBinary(OpSub, grad, rowDot(scratch, grad, y)).update(OpMul, y).Cast(t.dtype)
		}
	})
}

// LogSumExp returns log(sum(exp(t))) along the last axis, which it drops. The result is F32, or F64 for F64.
func (t *Tensor) LogSumExp() *Tensor {
	checkFloat("LogSumExp", t)
	last := t.axis("LogSumExp", -1)
	return t.applyUnary("LogSumExp", func(tape *Tape) (*Tensor, gradientOf) {
		result := t.device.empty(wideType(t.dtype), t.shape[:last]...)
		t.device.backend.LogSumExp(result.dense(result.Len()), t.rows())
		x := tape.Save(t)
		return result, func(grad *Tensor) *Tensor {
			return x.wide().Softmax().update(OpMul, grad.Unsqueeze(-1)).Cast(t.dtype)
		}
	})
}

// RoPE rotates t [batch, tokens, heads, d] by the constants cos and sin [tokens, d/2], which
// are cast to t's dtype. Element i pairs with i + d/2, as in Hugging Face's Llama.
func (t *Tensor) RoPE(cos, sin *Tensor) *Tensor {
	checkFloat("RoPE", t)
	checkFloat("RoPE", cos, sin)
	checkLive("RoPE", t, cos)
	checkConstant("RoPE", "cos", cos)
	checkConstant("RoPE", "sin", sin)
	checkSameShape("RoPE", cos, sin)
	if t.Rank() != 4 || t.shape[3]%2 != 0 || !slices.Equal(cos.shape, []int{t.shape[1], t.shape[3] / 2}) {
		panic(shapeError("RoPE", "[batch, tokens, heads, d] and angles [tokens, d/2]", t.shape, cos.shape))
	}
	return t.applyUnary("RoPE", func(tape *Tape) (*Tensor, gradientOf) {
		result, cos, sin := t.emptyLike(), cos.Cast(t.dtype), sin.Cast(t.dtype)
		t.device.backend.RoPE(result.whole(), t.whole(), cos.whole(), sin.whole())
		cos, sin = tape.Save(cos), tape.Save(sin)
		return result, func(grad *Tensor) *Tensor { return grad.RoPE(cos, sin.Neg()) }
	})
}
