package cpu

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// GELU's tanh form is x * sigmoid(k*x), for k = geluLinear + geluCubic * x².
var (
	geluLinear = math.Sqrt(8 / math.Pi)
	geluCubic  = 0.044715 * geluLinear
)

// geGLU chains vector kernels on a run that stays in the first cache: gelu(x) = silu(k*x) / k.
func (e *engine[T]) geGLU(dst, up, gate tensor.View) {
	multiply, divide := e.Binary[tensor.OpMul], e.Binary[tensor.OpDiv]
	newWalk(dst, up, gate).visit(e.team, func(s *scratch, at *runs, n int) {
		out, x, k, scaled := e.target(s, at[0], n), e.load(s, at[2], n), take[T](s, n), take[T](s, n)
		multiply(k, x, x)
		e.Affine(k, k, T(geluCubic), T(geluLinear))
		multiply(scaled, x, k)
		divide(k, e.load(s, at[1], n), k)
		e.SwiGLU(out, scaled, k)
		e.store(s, at[0], out)
	})
}

// geGLUSlope does likewise: gelu'(x) = sigmoid * (1 + x * (1 - sigmoid) * (geluLinear + 3 * geluCubic * x²)).
func (e *engine[T]) geGLUSlope(dst, scale, points tensor.View) {
	multiply := e.Binary[tensor.OpMul]
	newWalk(dst, scale, points).visit(e.team, func(s *scratch, at *runs, n int) {
		out, x := e.target(s, at[0], n), e.load(s, at[2], n)
		square, sigmoid, slope := take[T](s, n), take[T](s, n), take[T](s, n)
		multiply(square, x, x)
		e.Affine(sigmoid, square, T(geluCubic), T(geluLinear))
		multiply(sigmoid, sigmoid, x)
		e.Unary[tensor.OpSigmoid](sigmoid, sigmoid)

		e.Affine(slope, sigmoid, -1, 1)
		multiply(slope, slope, x)
		e.Affine(square, square, T(3*geluCubic), T(geluLinear))
		multiply(slope, slope, square)
		e.Affine(slope, slope, 1, 1)
		multiply(slope, slope, sigmoid)
		multiply(out, slope, e.load(s, at[1], n))
		e.store(s, at[0], out)
	})
}
