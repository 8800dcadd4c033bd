package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var castKernels = []kernel{
	{"widenBF16", "dst []float32, src []byte", widen(isa.ISA.LoadBF16)},
	{"widenF16", "dst []float32, src []byte", widen(isa.ISA.LoadF16)},
	{"narrowBF16", "dst []byte, src []float32", narrowBF16},
	{"narrowF16", "dst []byte, src []float32", narrowF16},
	{"roundValues", "values []float32, rounding int", roundValues},
}

// nearestEven is the rounding operand of VCVTPS2PH.
const nearestEven = operand.U8(0)

func widen(load func(isa.ISA, operand.Op) reg.VecVirtual) func(isa.ISA) reg.Register {
	return func(s isa.ISA) reg.Register {
		dst, src := isa.Slice("dst"), isa.Slice("src")
		return eachStep("dst", s.Lanes, func(i cursor) { build.VMOVUPS(load(s, i.at(src, 2)), i.at(dst, 4)) })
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
