package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var castKernels = []kernel{
	{"widenBF16", "dst []float32, src []byte", widen(isa.ISA.LoadBF16, 2)},
	{"widenF16", "dst []float32, src []byte", widen(isa.ISA.LoadF16, 2)},
	{"widenF32", "dst []float32, src []byte", widen(isa.ISA.Load, 4)},
	{"narrowBF16", "dst []byte, src []float32", narrowBF16},
	{"narrowF16", "dst []byte, src []float32", narrowF16},
	{"roundValues", "values []float32, rounding int", roundValues},
	{"skipRounded", "values, rounded []float32, rounding int", skipRounded},
}

// nearestEven is the rounding operand of VCVTPS2PH.
const nearestEven = operand.U8(0)

// widen takes a cache line of values of a size at each step.
func widen(load func(isa.ISA, operand.Op) reg.VecVirtual, size int) func(isa.ISA) reg.Register {
	return func(s isa.ISA) reg.Register {
		dst, src, step := isa.Slice("dst"), isa.Slice("src"), lineBytes/size
		return eachStep("dst", step, func(i cursor) {
			line := i.at(src, uint8(size))
			fetchAhead(line)
			for n := 0; n < step; n += s.Lanes {
				build.VMOVUPS(load(s, line.Offset(size*n)), i.at(dst, 4).Offset(4*n))
			}
		})
	}
}

func narrowF16(s isa.ISA) reg.Register {
	dst, src := isa.Slice("dst"), isa.Slice("src")
	return eachStep("src", s.Lanes, func(i cursor) { build.VCVTPS2PH(nearestEven, s.Load(i.at(src, 4)), i.at(dst, 2)) })
}

func narrowBF16(s isa.ISA) reg.Register {
	dst, src, carry := isa.Slice("dst"), isa.Slice("src"), bf16Carrier(s)
	var quadOrder reg.VecVirtual
	if s == isa.AVX512 {
		quadOrder = s.Load(isa.Table(0, 0, 2, 0, 4, 0, 6, 0, 1, 0, 3, 0, 5, 0, 7, 0))
	}
	return eachStep("src", 2*s.Lanes, func(i cursor) {
		first, second := s.Load(i.at(src, 4)), s.Load(i.at(src, 4).Offset(s.Bytes()))
		for _, v := range []reg.VecVirtual{first, second} {
			carry(v)
			build.VPSRLD(operand.U8(16), v, v)
		}
		// The pack interleaves its sources four values at a time.
		build.VPACKUSDW(second, first, first)
		if s == isa.AVX512 {
			build.VPERMQ(first, quadOrder, first)
		} else {
			build.VPERMQ(operand.U8(0b11_01_10_00), first, first)
		}
		build.VMOVUPS(first, i.at(dst, 2))
	})
}

// bf16Carrier loads constants and returns the step that leaves a vector's nearest BF16 values in
// its lanes' high halves. It uses integers, since the CPU's own conversion flushes subnormals.
func bf16Carrier(s isa.ISA) func(v reg.VecVirtual) {
	one, belowHalf, quietNaN := s.Bits(1), s.Bits(0x7FFF), s.Bits(0x7FC00000)
	return func(v reg.VecVirtual) {
		isNaN, odd := s.Compare(v, isa.Unordered, v), s.Vector()
		build.VPSRLD(operand.U8(16), v, odd)
		build.VANDPS(one, odd, odd)
		build.VPADDD(belowHalf, v, v)
		build.VPADDD(odd, v, v)
		s.Blend(isNaN, quietNaN, v)
	}
}

// withRounding emits body once for each simd.Rounding, and gives it the step that rounds a vector in place.
func withRounding(s isa.ISA, body func(round func(v reg.VecVirtual)) reg.Register) reg.Register {
	const toF32, toBF16, roundings = 0, 1, 3
	return choose("rounding", roundings, func(rounding int) reg.Register {
		switch rounding {
		case toF32:
			return body(func(reg.VecVirtual) {})
		case toBF16:
			carry, highHalf := bf16Carrier(s), s.Bits(0xFFFF0000)
			return body(func(v reg.VecVirtual) {
				carry(v)
				build.VANDPS(highHalf, v, v)
			})
		}
		return body(func(v reg.VecVirtual) {
			half := s.Half()
			build.VCVTPS2PH(nearestEven, v, half)
			build.VCVTPH2PS(half, v)
		})
	})
}

func roundValues(s isa.ISA) reg.Register {
	values := isa.Slice("values")
	return withRounding(s, func(round func(reg.VecVirtual)) reg.Register {
		return eachStep("values", s.Lanes, func(i cursor) {
			v := s.Load(i.at(values, 4))
			round(v)
			build.VMOVUPS(v, i.at(values, 4))
		})
	})
}

// skipRounded stops at the first vector in which rounding the values gives other bits than rounded holds.
func skipRounded(s isa.ISA) reg.Register {
	values, rounded := isa.Slice("values"), isa.Slice("rounded")
	return withRounding(s, func(round func(reg.VecVirtual)) reg.Register {
		found := isa.NewLabel("found")
		done := eachStep("values", s.Lanes, func(i cursor) {
			v := s.Load(i.at(values, 4))
			round(v)
			if s == isa.AVX512 {
				differs := build.K()
				build.VPCMPD(operand.U8(4), i.at(rounded, 4), v, differs) // not equal
				s.JumpIfAny(differs, found)
				return
			}
			build.VXORPS(i.at(rounded, 4), v, v)
			build.VPTEST(v, v)
			build.JNZ(operand.LabelRef(found))
		})
		build.Label(found)
		return done
	})
}
