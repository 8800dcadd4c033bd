package main

import (
	"math"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

// function emits a function of one vector. It may overwrite its argument.
type function func(x vector) vector

// exponential splits x into n*ln2 + r and takes 2^n times the Taylor series of exp(r), whose
// first omitted term is a tenth of an ulp. Overflow and gradual underflow fall out of the scaling.
func exponential(s isa.ISA) function {
	const ln2High = float32(math.Ln2)
	lowest, highest, log2e := hoist(s, -105), hoist(s, 89), hoist(s, math.Log2E)
	high, low := hoist(s, ln2High), hoist(s, float32(math.Ln2-float64(ln2High)))
	series := polynomial(s, 1.0/5040, 1.0/720, 1.0/120, 1.0/24, 1.0/6, 1.0/2, 1, 1)
	return func(x vector) vector {
		// With x as the first operand, a NaN passes through.
		build.VMAXPS(x, lowest(), x)
		build.VMINPS(x, highest(), x)
		n := round(s, apply(s, build.VMULPS, x, log2e()))
		build.VFNMADD231PS(high(), n, x)
		build.VFNMADD231PS(low(), n, x)
		return scaleByPowerOfTwo(s, series(x), n)
	}
}

func round(s isa.ISA, x vector) vector {
	const toEvenQuietly = operand.U8(8)
	if s == isa.AVX512 {
		build.VRNDSCALEPS(toEvenQuietly, x, x)
	} else {
		build.VROUNDPS(toEvenQuietly, x, x)
	}
	return x
}

func scaleByPowerOfTwo(s isa.ISA, x, n vector) vector {
	if s == isa.AVX512 {
		return apply(s, build.VSCALEFPS, x, n)
	}
	// 2^n may not be a normal float, but its two halves are.
	half := s.Vector()
	build.VCVTPS2DQ(n, n)
	build.VPSRAD(operand.U8(1), n, half)
	build.VPSUBD(half, n, n)
	for _, exponent := range []vector{half, n} {
		build.VPSLLD(operand.U8(23), exponent, exponent)
		build.VPADDD(s.Float(1), exponent, exponent)
		build.VMULPS(exponent, x, x)
	}
	return x
}

// logistic returns an emitter of numerator / (1 + exp(-x)), with a numerator of x or else 1.
func logistic(s isa.ISA, timesX bool) function {
	exp, zero, one := exponential(s), s.Zero(), s.Float(1)
	return func(x vector) vector {
		denominator := apply(s, build.VADDPS, exp(apply(s, build.VSUBPS, zero, x)), one)
		if timesX {
			return apply(s, build.VDIVPS, x, denominator)
		}
		return apply(s, build.VDIVPS, one, denominator)
	}
}

// hyperbolicTangent is 2*sigmoid(2x) - 1. Within 1/2 of zero, where that difference would cancel, it is the
// Taylor series instead.
func hyperbolicTangent(s isa.ISA) function {
	sigmoid := logistic(s, false)
	series := polynomial(s,
		-929569.0/638512875, 21844.0/6081075, -1382.0/155925, 62.0/2835, -17.0/315, 2.0/15, -1.0/3, 1)
	return func(x vector) vector {
		result := sigmoid(apply(s, build.VADDPS, x, x))
		build.VFMADD213PS(s.Float(-1), s.Float(2), result)
		square := apply(s, build.VMULPS, x, x)
		nearZero := apply(s, build.VMULPS, series(square), x)
		s.Blend(s.Compare(square, isa.Less, s.Float(0.25)), nearZero, result)
		return result
	}
}
