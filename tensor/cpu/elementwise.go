package cpu

import (
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

func (e *engine[T]) fill(dst tensor.View, value float64) {
	newWalk(dst).visit(e.team, func(s *scratch, at *runs, n int) {
		out := e.target(s, at[0], n)
		e.Fill(out, T(value))
		e.store(s, at[0], out)
	})
}

func (e *engine[T]) mapOne(dst, src tensor.View, f func(dst, src []T)) {
	newWalk(dst, src).visit(e.team, func(s *scratch, at *runs, n int) {
		out := e.target(s, at[0], n)
		f(out, e.load(s, at[1], n))
		e.store(s, at[0], out)
	})
}

func (e *engine[T]) mapTwo(dst, a, b tensor.View, f func(dst, a, b []T)) {
	newWalk(dst, a, b).visit(e.team, func(s *scratch, at *runs, n int) {
		out := e.target(s, at[0], n)
		f(out, e.load(s, at[1], n), e.load(s, at[2], n))
		e.store(s, at[0], out)
	})
}

func (e *engine[T]) unary(op tensor.UnaryOp, dst, src tensor.View) { e.mapOne(dst, src, e.Unary[op]) }

func (e *engine[T]) affine(dst, src tensor.View, scale, shift float64) {
	e.mapOne(dst, src, func(dst, src []T) { e.Affine(dst, src, T(scale), T(shift)) })
}

func (e *engine[T]) swiGLU(dst, gate, up tensor.View) { e.mapTwo(dst, gate, up, e.SwiGLU) }

// wrapping is the I32 arithmetic that can overflow.
var wrapping = [...]func(a, b int32) int32{
	tensor.OpAdd: func(a, b int32) int32 { return a + b },
	tensor.OpSub: func(a, b int32) int32 { return a - b },
	tensor.OpMul: func(a, b int32) int32 { return a * b },
}

func (e *engine[T]) binary(op tensor.BinaryOp, dst, a, b tensor.View) {
	switch {
	case op >= tensor.OpEqual:
		e.compare(op, dst, a, b)
	case op == tensor.OpSiLUSlope:
		e.siluSlope(dst, a, b)
	case op == tensor.OpGeGLU:
		e.geGLU(dst, a, b)
	case op == tensor.OpGeGLUSlope:
		e.geGLUSlope(dst, a, b)
	case a.DType == tensor.I32 && int(op) < len(wrapping):
		e.mapTwo(dst, a, b, kernel.Pairwise(func(a, b T) T { return T(wrapping[op](int32(a), int32(b))) }))
	default:
		e.mapTwo(dst, a, b, e.Binary[op])
	}
}

// siluSlope chains vector kernels on a run that stays in the first cache: silu'(x) = sigmoid * (1 + x*(1 - sigmoid)).
func (e *engine[T]) siluSlope(dst, scale, points tensor.View) {
	multiply := e.Binary[tensor.OpMul]
	newWalk(dst, scale, points).visit(e.team, func(s *scratch, at *runs, n int) {
		out, x, sigmoid, slope := e.target(s, at[0], n), e.load(s, at[2], n), take[T](s, n), take[T](s, n)
		e.Unary[tensor.OpSigmoid](sigmoid, x)
		e.Affine(slope, sigmoid, -1, 1)
		multiply(slope, slope, x)
		e.Affine(slope, slope, 1, 1)
		multiply(slope, slope, sigmoid)
		multiply(out, slope, e.load(s, at[1], n))
		e.store(s, at[0], out)
	})
}

func (e *engine[T]) compare(op tensor.BinaryOp, dst, a, b tensor.View) {
	newWalk(dst, a, b).visit(e.team, func(s *scratch, at *runs, n int) {
		left, right := e.load(s, at[1], n), e.load(s, at[2], n)
		if at[0].stride == 1 {
			e.Compare[op](at[0].bytes()[:n], left, right)
			return
		}
		truths := take[byte](s, n)
		e.Compare[op](truths, left, right)
		castStrided(at[0].bytes(), at[0].stride, truths, 1, n)
	})
}

func (e *engine[T]) where(dst, cond, a, b tensor.View) {
	newWalk(dst, cond, a, b).visit(e.team, func(s *scratch, at *runs, n int) {
		out := e.target(s, at[0], n)
		e.Where(out, raw[byte](s, at[1], n), e.load(s, at[2], n), e.load(s, at[3], n))
		e.store(s, at[0], out)
	})
}

func (e *engine[T]) adamW(param, grad, mean, variance tensor.View, step tensor.AdamWStep) {
	rounded := &kernel.AdamWStep[T]{
		Beta1: T(step.Beta1), Rest1: T(1 - step.Beta1), Beta2: T(step.Beta2), Rest2: T(1 - step.Beta2),
		Epsilon: T(step.Epsilon), Decay: T(step.Decay), StepSize: T(step.StepSize),
		RootCorrection: T(step.RootCorrection),
	}
	params, grads, means, variances := flat(param), flat(grad), elements[T](flat(mean)), elements[T](flat(variance))
	e.team.split(count(param), 1, func(s *scratch, from, to int) {
		for ; from < to; from += chunk {
			n := min(chunk, to-from)
			values := e.load(s, params.from(from), n)
			e.AdamW(values, e.load(s, grads.from(from), n), means[from:from+n], variances[from:from+n], rounded)
			e.store(s, params.from(from), values)
			s.reset()
		}
	})
}
