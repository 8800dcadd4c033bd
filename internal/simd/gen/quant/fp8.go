package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var fp8Kernels = []kernel{
	{"scaleEach", "values, scales []float32", scaleEach},
	{"scaleRuns", "values, scales []float32, run int", scaleRuns},
	{"decodeFP8", "dst []float32, codes []byte, scales []float32, run, format, rounding int", decodeFP8},
	{"encodeE4M3", "codes []byte, values, scales []float32, run int", encodeE4M3},
	{"skipNear", "source, decoded, scales []float32, run int, relative, floor float32", skipNear},
}

func scaleEach(s isa.ISA) reg.Register {
	values, scales := isa.Slice("values"), isa.Slice("scales")
	return eachStep("values", s.Lanes, func(i cursor) {
		multiplyInPlace(s, i.at(values, 4), s.Load(i.at(scales, 4)))
	})
}

func scaleRuns(s isa.ISA) reg.Register {
	values := isa.Slice("values")
	return eachScaledVector(s, "values", func(i cursor, scale reg.Register) {
		multiplyInPlace(s, i.at(values, 4), scale)
	})
}

func multiplyInPlace(s isa.ISA, values operand.Mem, scale reg.Register) {
	product := s.Vector()
	build.VMULPS(values, scale, product)
	build.VMOVUPS(product, values)
}

// eachScaledVector runs body on each whole vector of a slice parameter with the scale of its run.
// Either a run is a whole number of vectors, or the slice is no longer than one.
func eachScaledVector(s isa.ISA, slice string, body func(i cursor, scale reg.Register)) reg.Register {
	scales, run, end, i := isa.Slice("scales"), isa.Int("run"), wholeSteps(slice, s.Lanes), newCursor()
	i.until(end, 0, func() {
		scale, runEnd := s.Broadcast(scales), i.plus(run)
		isa.Advance(scales, 4)
		build.CMPQ(runEnd, end)
		build.CMOVQGT(end, runEnd)
		i.until(runEnd, s.Lanes, func() { body(i, scale) })
	})
	return i.GPVirtual
}

func decodeFP8(s isa.ISA) reg.Register {
	// In the order of simd.FP8.
	loaders := []func(isa.ISA) func(operand.Mem) reg.VecVirtual{e4m3Loader, e5m2Loader}
	dst, codes := isa.Slice("dst"), isa.Slice("codes")
	return choose("format", len(loaders), func(format int) reg.Register {
		load := loaders[format](s)
		return withRounding(s, func(round func(reg.VecVirtual)) reg.Register {
			return eachScaledVector(s, "dst", func(i cursor, scale reg.Register) {
				fetchAhead(i.at(codes, 1))
				v := load(i.at(codes, 1))
				build.VMULPS(scale, v, v)
				round(v)
				build.VMOVUPS(v, i.at(dst, 4))
			})
		})
	})
}

// e4m3Loader moves a code's exponent and mantissa into an F16, which then holds 1/256 of its
// value, subnormals included. That leaves a copy of the sign in the exponent's top bit. Adding
// one to the mantissa flips that bit only in a NaN, so an XOR clears it for numbers and sets it for NaN.
func e4m3Loader(s isa.ISA) func(operand.Mem) reg.VecVirtual {
	mantissaStep, exponentTop, rebias := s.Bits(0x00800080), s.Bits(0x40004000), s.Float(256)
	return func(codes operand.Mem) reg.VecVirtual {
		half, carried := s.Half(), s.Half()
		build.VPMOVSXBW(codes, half)
		build.VPSLLW(operand.U8(7), half, half)
		build.VPADDW(s.LowHalf(mantissaStep), half, carried)
		build.VANDPS(s.LowHalf(exponentTop), carried, carried)
		build.VXORPS(carried, half, half)
		v := s.LoadF16(half)
		build.VMULPS(rebias, v, v)
		return v
	}
}

func e5m2Loader(s isa.ISA) func(operand.Mem) reg.VecVirtual {
	return func(codes operand.Mem) reg.VecVirtual {
		half := s.Half()
		build.VPMOVZXBW(codes, half)
		build.VPSLLW(operand.U8(8), half, half)
		return s.LoadF16(half)
	}
}

// encodeE4M3 follows simd.e4m3Code step by step.
func encodeE4M3(s isa.ISA) reg.Register {
	codes, values := isa.Slice("codes"), isa.Slice("values")
	magnitude, largest, exponentBits := s.Bits(magnitudeBits), s.Float(448), s.Bits(0x7F800000)
	leastNormal, lift := s.Float(0x1p-6), s.Bits(20<<23)
	return eachScaledVector(s, "values", func(i cursor, scale reg.Register) {
		v, sign, binade, carrier := s.Vector(), s.Vector(), s.Vector(), s.Vector()
		build.VMULPS(i.at(values, 4), scale, v)
		build.VANDNPS(v, magnitude, sign)
		build.VANDPS(magnitude, v, v)
		build.VPMINUD(largest, v, v)
		build.VANDPS(exponentBits, v, binade)
		build.VPMAXUD(leastNormal, binade, binade)
		build.VPADDD(lift, binade, carrier)
		build.VADDPS(carrier, v, v)
		build.VPSUBD(carrier, v, v)
		build.VPSUBD(leastNormal, binade, binade)
		build.VPSRLD(operand.U8(20), binade, binade)
		build.VPSRLD(operand.U8(24), sign, sign)
		build.VPADDD(binade, v, v)
		build.VPADDD(sign, v, v)
		packed := build.XMM()
		if s == isa.AVX512 {
			build.VPMOVDB(v, packed)
			build.VMOVUPS(packed, i.at(codes, 1))
			return
		}
		build.VEXTRACTI128(operand.U8(1), v, packed)
		build.VPACKUSDW(packed, v.AsX(), packed)
		build.VPACKUSWB(packed, packed, packed)
		build.VMOVQ(packed, i.at(codes, 1))
	})
}

// skipNear stops at the first vector that holds a value too far from its source.
func skipNear(s isa.ISA) reg.Register {
	source, decoded, found := isa.Slice("source"), isa.Slice("decoded"), isa.NewLabel("found")
	relative, floor, magnitude := s.BroadcastParam("relative"), s.BroadcastParam("floor"), s.Bits(magnitudeBits)
	done := eachScaledVector(s, "source", func(i cursor, scale reg.Register) {
		limit, difference, least := s.Load(i.at(source, 4)), s.Vector(), s.Vector()
		build.VSUBPS(i.at(decoded, 4), limit, difference)
		build.VMULPS(relative, limit, limit)
		build.VMULPS(floor, scale, least)
		for _, v := range []reg.VecVirtual{limit, difference, least} {
			build.VANDPS(magnitude, v, v)
		}
		build.VPMAXUD(least, limit, limit)
		s.JumpIfAny(s.Compare(difference, isa.NotLessEqual, limit), found)
	})
	build.Label(found)
	return done
}
