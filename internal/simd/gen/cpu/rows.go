package main

import (
	"math"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

func reductions(s isa.ISA) {
	sum(s, "sum", func(x vector) vector { return x })
	sum(s, "sumSquares", func(x vector) vector { return apply(s, build.VMULPS, x, x) })
	extreme(s, "min", build.VMINPS, math.Inf(1))
	extreme(s, "max", build.VMAXPS, math.Inf(-1))

	s.Func("skipUnequal", "func(src []float32, value float32) int",
		"returns where the first whole vector that holds value or a NaN starts, or else the tail.")
	const equalOrUnordered = isa.Predicate(0x08)
	src, value, found := isa.Slice("src"), s.BroadcastParam("value"), isa.NewLabel("found")
	end := wholeVectors(s, isa.Len("src"), func(l lanes) {
		s.JumpIfAny(s.Compare(l.load(src), equalOrUnordered, value), found)
	})
	build.Label(found)
	build.Store(end.index, build.ReturnIndex(0))
	isa.Return()
}

func sum(s isa.ISA, name string, term function) {
	s.Func(name, "func(src []float32) float32")
	src, total := isa.Slice("src"), s.Zero()
	eachVector(s, isa.Len("src"), func(l lanes) { build.VADDPS(term(l.load(src)), total, total) })
	returnFolded(s, build.VADDPS, total)
}

// extreme collects NaNs apart from the running extreme, to keep the loop's dependency chain short.
func extreme(s isa.ISA, name string, op instruction, start float64) {
	s.Func(name, "func(src []float32) float32")
	src, best, nans := isa.Slice("src"), s.Float(float32(start)), s.Zero()
	eachVector(s, isa.Len("src"), func(l lanes) {
		x := l.load(src)
		l.fold(op, x, best)
		s.Blend(s.Compare(x, isa.Unordered, x), x, nans)
	})
	s.Reduce(op, best)
	build.VORPS(nans, best, best) // the bits of a NaN, with any others set, are still a NaN
	returnFolded(s, build.VORPS, best)
}

func layers(s isa.ISA) {
	binary(s, "scaledProduct", ", scale float32", func() combiner {
		scale := s.BroadcastParam("scale")
		return func(a, b vector) vector { return apply(s, build.VMULPS, apply(s, build.VMULPS, a, scale), b) }
	})
	binary(s, "swiGLU", "", func() combiner {
		silu := logistic(s, true)
		return func(gate, up vector) vector { return apply(s, build.VMULPS, silu(gate), up) }
	})
	rotate(s)

	s.Func("expSum", "func(dst, src []float32, shift float32) float32")
	dst, src, shift := isa.Slice("dst"), isa.Slice("src"), s.BroadcastParam("shift")
	exp, total := exponential(s), s.Zero()
	eachVector(s, isa.Len("dst"), func(l lanes) {
		weight := exp(apply(s, build.VSUBPS, l.load(src), shift))
		l.store(weight, dst)
		l.fold(build.VADDPS, weight, total)
	})
	returnFolded(s, build.VADDPS, total)
}

func rotate(s isa.ISA) {
	s.Func("rotate", "func(cos, sin, dst, x []float32)")
	cosines, sines, dst, x, half := isa.Slice("cos"), isa.Slice("sin"), isa.Slice("dst"), isa.Slice("x"), isa.Len("cos")
	upperDst, upperX := address(dst.Idx(half, 4)), address(x.Idx(half, 4))
	eachVector(s, half, func(l lanes) {
		cos, sin, a, b := l.load(cosines), l.load(sines), l.load(x), l.load(upperX)
		lower, upper := apply(s, build.VMULPS, a, cos), apply(s, build.VMULPS, b, cos)
		build.VFNMADD231PS(b, sin, lower)
		build.VFMADD231PS(a, sin, upper)
		l.store(lower, dst)
		l.store(upper, upperDst)
	})
	isa.Return()
}

// address returns a new pointer to at.
func address(at operand.Mem) operand.Mem {
	pointer := build.GP64()
	build.LEAQ(at, pointer)
	return operand.Mem{Base: pointer}
}

// divergence takes each term as P*(exp(-gap) - 1 + gap), with gap = log(P/Q): by its series
// where the gap is small, since the three parts would cancel, and as Q - P + P*gap elsewhere.
func divergence(s isa.ISA) {
	s.Func("divergence", "func(p, q []float32, lseP, lseQ float32) float32")
	ps, qs, lseP, lseQ := isa.Slice("p"), isa.Slice("q"), s.BroadcastParam("lseP"), s.BroadcastParam("lseQ")
	lseGap, exp, total := apply(s, build.VSUBPS, lseP, lseQ), exponential(s), s.Zero()
	series := polynomial(s, 1.0/40320, -1.0/5040, 1.0/720, -1.0/120, 1.0/24, -1.0/6, 1.0/2)
	eachVector(s, isa.Len("p"), func(l lanes) {
		p, q := l.load(ps), l.load(qs)
		gap := apply(s, build.VSUBPS, apply(s, build.VSUBPS, p, q), lseGap)
		mass := exp(apply(s, build.VSUBPS, p, lseP))
		term := apply(s, build.VSUBPS, exp(apply(s, build.VSUBPS, q, lseQ)), mass)
		weightedGap, zero := apply(s, build.VMULPS, mass, gap), s.Zero()
		s.Blend(s.Compare(mass, isa.Equal, zero), zero, weightedGap) // 0 log 0 is 0
		build.VADDPS(weightedGap, term, term)
		square := apply(s, build.VMULPS, gap, gap)
		near := apply(s, build.VMULPS, apply(s, build.VMULPS, series(gap), square), mass)
		s.Blend(s.Compare(square, isa.Less, s.Float(0.25)), near, term)
		l.fold(build.VADDPS, term, total)
	})
	returnFolded(s, build.VADDPS, total)
}
