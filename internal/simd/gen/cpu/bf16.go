package main

import (
	"math"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

// Go's assembler does not know the BF16 instructions, so they are emitted as bytes. avo cannot
// see their operands: a function that uses them must assign all its vector registers by hand.

// dotPairs emits VDPBF16PS.
func dotPairs(a, b, sum reg.Physical) { encode(prefixF3, 0x52, a, b, sum) }

// narrowTwo emits VCVTNE2PS2BF16.
func narrowTwo(low, high, dst reg.Physical) { encode(prefixF2, 0x72, low, high, dst) }

const (
	prefixF3 = 2
	prefixF2 = 3
)

// encode emits EVEX.512.prefix.0F38.W0 opcode /r on three registers.
func encode(prefix, opcode uint32, second, first, dst reg.Physical) {
	rm, v, r := uint32(second.PhysicalIndex()), uint32(first.PhysicalIndex()), uint32(dst.PhysicalIndex())
	inverted := func(number uint32, bit int) uint32 { return ^number >> bit & 1 }
	p0 := inverted(r, 3)<<7 | inverted(rm, 4)<<6 | inverted(rm, 3)<<5 | inverted(r, 4)<<4 | 0x02
	p1 := ^v&15<<3 | 0x04 | prefix
	p2 := inverted(v, 4)<<3 | 0x40
	modRM := 0xC0 | r&7<<3 | rm&7
	opcodeBytes := operand.U32(0x62 | p0<<8 | p1<<16 | p2<<24)
	build.Instruction(&ir.Instruction{Opcode: "LONG", Operands: []operand.Op{opcodeBytes}})
	build.Instruction(&ir.Instruction{Opcode: "WORD", Operands: []operand.Op{operand.U16(opcode | modRM<<8)}})
}

func pair() {
	s := paired.ISA
	s.Func("pair", "func(words, values []float32)")
	words, values, count, done := isa.Slice("words"), isa.Slice("values"), isa.Len("values"), isa.NewLabel("done")
	isa.Loop(count, 2*s.Lanes, func() {
		build.VMOVUPS(values, reg.Z0)
		build.VMOVUPS(values.Offset(s.Bytes()), reg.Z1)
		narrowTwo(reg.Z0, reg.Z1, reg.Z0)
		build.VMOVUPS(reg.Z0, words)
		isa.Advance(values, 2*s.Bytes())
		isa.Advance(words, s.Bytes())
	})
	build.TESTQ(count, count)
	build.JZ(operand.LabelRef(done))
	low, high := firstLanes(s, count), build.K()
	build.KSHIFTRD(operand.U8(s.Lanes), low, high)
	build.VMOVUPS_Z(values, low, reg.Z0)
	build.VMOVUPS_Z(values.Offset(s.Bytes()), high, reg.Z1)
	narrowTwo(reg.Z0, reg.Z1, reg.Z0)
	build.INCQ(count)
	build.SHRQ(operand.U8(1), count)
	build.VMOVUPS(reg.Z0, firstLanes(s, count), words)
	build.Label(done)
	isa.Return()
}

// pairRows returns an emitter of the words that hold a vector of one row in their low halves, and of another in their
// high ones.
func pairRows() func(even, odd operand.Mem) reg.Physical {
	lanes := uint32(paired.Lanes)
	order := make([]uint32, lanes)
	for i := range lanes {
		order[i] = i | (i+lanes)<<16
	}
	build.VMOVUPS(isa.Table(order...), reg.Z2)
	return func(even, odd operand.Mem) reg.Physical {
		build.VMOVUPS(even, reg.Z0)
		build.VMOVUPS(odd, reg.Z1)
		narrowTwo(reg.Z0, reg.Z1, reg.Z0)
		build.VPERMW(reg.Z0, reg.Z2, reg.Z0)
		return reg.Z0
	}
}

// expPairs needs only BF16's accuracy: 2^x is 2^floor(x) times a cubic in x's fraction, good to one part in 10,000.
func expPairs() {
	const keepFraction, halfStep = operand.U8(9), 0x8000
	s := paired.ISA
	s.Func("expPairs", "func(words, values []float32, shift float32) float32", "takes whole pairs of vectors.")
	words, values, shift := isa.Slice("words"), isa.Slice("values"), s.BroadcastParam("shift")
	log2e, rounding, total := s.Float(math.Log2E), s.Bits(halfStep), s.Zero()
	cubic := polynomial(s, 0.07706834, 0.22764358, 0.6951171, 1)
	highHalves := make([]uint32, s.Lanes)
	for i := range uint32(s.Lanes) {
		highHalves[i] = (4*i + 1) | (4*i+3)<<16
	}
	order := s.Load(isa.Table(highHalves...))
	exp := func(at operand.Mem) vector {
		x, fraction := apply(s, build.VMULPS, apply(s, build.VSUBPS, s.Load(at), shift), log2e), s.Vector()
		build.VREDUCEPS(keepFraction, x, fraction)
		return apply(s, build.VSCALEFPS, cubic(fraction), x)
	}
	isa.Loop(isa.Len("values"), 2*s.Lanes, func() {
		low, high := exp(values), exp(values.Offset(s.Bytes()))
		build.VADDPS(apply(s, build.VADDPS, low, high), total, total)
		pairs := apply(s, build.VPADDD, low, rounding)
		build.VPERMT2W(apply(s, build.VPADDD, high, rounding), order, pairs)
		build.VMOVUPS(pairs, words)
		isa.Advance(values, 2*s.Bytes())
		isa.Advance(words, s.Bytes())
	})
	returnFolded(s, build.VADDPS, total)
}
