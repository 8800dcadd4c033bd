package tensor

import "math"

// fromInput applies a function whose backward rule uses its input x.
func (t *Tensor) fromInput(name string, op UnaryOp, rule func(grad, x *Tensor) *Tensor) *Tensor {
	checkFloat(name, t)
	return t.applyUnary(name, func(tape *Tape) (*Tensor, gradientOf) {
		x := tape.Save(t)
		return t.emptyLike().setUnary(op, t), func(grad *Tensor) *Tensor {
			return rule(grad.wide(), x.wide()).Cast(x.dtype)
		}
	})
}

// fromOutput applies a function whose backward rule uses its result y.
func (t *Tensor) fromOutput(name string, op UnaryOp, rule func(grad, y *Tensor) *Tensor) *Tensor {
	checkFloat(name, t)
	return t.applyUnary(name, func(tape *Tape) (*Tensor, gradientOf) {
		result := t.emptyLike().setUnary(op, t)
		y := tape.Save(result)
		return result, func(grad *Tensor) *Tensor { return rule(grad.wide(), y.wide()).Cast(y.dtype) }
	})
}

// fromNothing applies a function whose backward rule needs no tape.
func (t *Tensor) fromNothing(name string, op UnaryOp, rule gradientOf) *Tensor {
	checkFloat(name, t)
	return t.applyUnary(name, func(*Tape) (*Tensor, gradientOf) {
		return t.emptyLike().setUnary(op, t), rule
	})
}

func (t *Tensor) zerosLike() *Tensor { return t.emptyLike().fill(0) }

// Neg returns -t.
func (t *Tensor) Neg() *Tensor { return t.fromNothing("Neg", OpNeg, (*Tensor).Neg) }

// Sign returns -1, 0 or 1. Its gradient is zero.
func (t *Tensor) Sign() *Tensor { return t.fromNothing("Sign", OpSign, (*Tensor).zerosLike) }

// Round rounds to whole numbers, halves to even. Its gradient is zero.
func (t *Tensor) Round() *Tensor { return t.fromNothing("Round", OpRound, (*Tensor).zerosLike) }

// Abs returns |t|. Its gradient at zero is zero.
func (t *Tensor) Abs() *Tensor {
	return t.fromInput("Abs", OpAbs, func(grad, x *Tensor) *Tensor { return x.Sign().update(OpMul, grad) })
}

// Exp returns e to the power of t.
func (t *Tensor) Exp() *Tensor { return t.fromOutput("Exp", OpExp, (*Tensor).Mul) }

// Log returns the natural logarithm.
func (t *Tensor) Log() *Tensor { return t.fromInput("Log", OpLog, (*Tensor).Div) }

// Sqrt returns the square root.
func (t *Tensor) Sqrt() *Tensor {
	return t.fromOutput("Sqrt", OpSqrt, func(grad, y *Tensor) *Tensor { return grad.MulScalar(0.5).update(OpDiv, y) })
}

// Tanh returns the hyperbolic tangent.
func (t *Tensor) Tanh() *Tensor {
	return t.fromOutput("Tanh", OpTanh, func(grad, y *Tensor) *Tensor {
		return y.Mul(y).Affine(-1, 1).update(OpMul, grad)
	})
}

// Sigmoid returns 1 / (1 + exp(-t)).
func (t *Tensor) Sigmoid() *Tensor {
	return t.fromOutput("Sigmoid", OpSigmoid, func(grad, y *Tensor) *Tensor {
		return y.Affine(-1, 1).update(OpMul, y).update(OpMul, grad)
	})
}

// SiLU returns t * sigmoid(t).
func (t *Tensor) SiLU() *Tensor {
	return t.fromInput("SiLU", OpSiLU, func(grad, x *Tensor) *Tensor {
		return x.emptyLike().setBinary(OpSiLUSlope, grad, x)
	})
}

// Softplus returns log(1 + exp(t)), which stays accurate where it is tiny and finite where t is large.
func (t *Tensor) Softplus() *Tensor {
	return t.fromInput("Softplus", OpSoftplus, func(grad, x *Tensor) *Tensor { return x.Sigmoid().update(OpMul, grad) })
}

// GELU returns t times the standard normal distribution function of t: the exact form, not the tanh one.
func (t *Tensor) GELU() *Tensor {
	return t.fromInput("GELU", OpGELU, func(grad, x *Tensor) *Tensor {
		scaled := x.MulScalar(1 / math.Sqrt2)
		density := bell(scaled, 1/(math.Sqrt2*math.SqrtPi))
		return density.update(OpMul, x).update(OpAdd, scaled.Erf().Affine(0.5, 0.5)).update(OpMul, grad)
	})
}

// Erf returns the error function.
func (t *Tensor) Erf() *Tensor {
	return t.fromInput("Erf", OpErf, func(grad, x *Tensor) *Tensor {
		return bell(x, 2/math.SqrtPi).update(OpMul, grad)
	})
}

// bell returns height * exp(-x²).
func bell(x *Tensor, height float64) *Tensor {
	y := x.Mul(x)
	return y.setUnary(OpExp, y.setAffine(y, -1, math.Log(height)))
}

// ReLU returns max(t, 0). Its gradient at zero is zero.
func (t *Tensor) ReLU() *Tensor {
	return t.fromOutput("ReLU", OpReLU, func(grad, y *Tensor) *Tensor {
		zero := y.scalar(0)
		return Where(y.LessEqual(zero), zero, grad)
	})
}

// Sin returns the sine.
func (t *Tensor) Sin() *Tensor {
	return t.fromInput("Sin", OpSin, func(grad, x *Tensor) *Tensor { return x.Cos().update(OpMul, grad) })
}

// Cos returns the cosine.
func (t *Tensor) Cos() *Tensor {
	return t.fromInput("Cos", OpCos, func(grad, x *Tensor) *Tensor { return x.Sin().Neg().update(OpMul, grad) })
}

// Affine returns t*scale + shift.
func (t *Tensor) Affine(scale, shift float64) *Tensor { return t.affine("Affine", scale, shift) }

// AddScalar returns t + value.
func (t *Tensor) AddScalar(value float64) *Tensor { return t.affine("AddScalar", 1, value) }

// SubScalar returns t - value.
func (t *Tensor) SubScalar(value float64) *Tensor { return t.affine("SubScalar", 1, -value) }

// MulScalar returns t * value.
func (t *Tensor) MulScalar(value float64) *Tensor { return t.affine("MulScalar", value, 0) }

// DivScalar returns t / value, by a true division.
func (t *Tensor) DivScalar(value float64) *Tensor {
	checkFloat("DivScalar", t)
	return t.device.compose(func() *Tensor {
		wide := t.wide()
		quotient := wide.applyUnary("DivScalar", func(*Tape) (*Tensor, gradientOf) {
			return wide.emptyLike().setBinaryScalar(OpDiv, wide, value), func(grad *Tensor) *Tensor {
				return grad.DivScalar(value)
			}
		})
		return quotient.Cast(t.dtype)
	})
}

func (t *Tensor) affine(name string, scale, shift float64) *Tensor {
	checkFloat(name, t)
	return t.applyUnary(name, func(*Tape) (*Tensor, gradientOf) {
		return t.emptyLike().setAffine(t, scale, shift), func(grad *Tensor) *Tensor {
			if scale == 1 {
				return grad
			}
			return grad.MulScalar(scale)
		}
	})
}

// Clamp limits t to [low, high]; either may be infinite. The gradient passes wherever t is within them, ends included.
func (t *Tensor) Clamp(low, high float64) *Tensor {
	checkFloat("Clamp", t)
	if ordered := low <= high; !ordered {
		panic(misuse("Clamp", ErrArgument, "no number is between %g and %g", low, high))
	}
	return t.applyUnary("Clamp", func(tape *Tape) (*Tensor, gradientOf) {
		result := t.emptyLike().setBinaryScalar(OpMax, t, low)
		if !math.IsInf(high, 1) {
			result.setBinaryScalar(OpMin, result, high)
		}
		x, y := tape.Save(t), tape.Save(result)
		return result, func(grad *Tensor) *Tensor { return Where(x.Equal(y), grad, grad.scalar(0)) }
	})
}
