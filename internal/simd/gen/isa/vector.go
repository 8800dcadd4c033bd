package isa

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Vector returns a new full-width register.
func (s ISA) Vector() reg.VecVirtual {
	if s == AVX512 {
		return build.ZMM()
	}
	return build.YMM()
}

// Half returns a new register that holds 16 bits for each lane.
func (s ISA) Half() reg.VecVirtual {
	if s == AVX512 {
		return build.YMM()
	}
	return build.XMM()
}

// LowHalf returns the part of v that is as wide as a Half.
func (s ISA) LowHalf(v reg.VecVirtual) reg.Register {
	if s == AVX512 {
		return v.AsY()
	}
	return v.AsX()
}

// Zero returns a new vector of zeros.
func (s ISA) Zero() reg.VecVirtual {
	v := s.Vector()
	build.VXORPS(v, v, v)
	return v
}

// Load returns a new vector holding src, which is a register or unaligned memory.
func (s ISA) Load(src operand.Op) reg.VecVirtual {
	v := s.Vector()
	build.VMOVUPS(src, v)
	return v
}

// Broadcast returns a new vector with src, 32 bits of memory or of an XMM register, in every lane.
func (s ISA) Broadcast(src operand.Op) reg.VecVirtual {
	v := s.Vector()
	build.VBROADCASTSS(src, v)
	return v
}

// BroadcastParam returns a new vector with a 32-bit parameter in every lane.
func (s ISA) BroadcastParam(name string) reg.VecVirtual {
	param, err := build.Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return s.Broadcast(param.Addr)
}

// Bits returns a new vector with a constant in every lane.
func (s ISA) Bits(bits uint32) reg.VecVirtual { return s.Broadcast(Table(bits)) }

// Float returns a new vector with a constant in every lane.
func (s ISA) Float(value float32) reg.VecVirtual { return s.Broadcast(FloatTable(value)) }

// LoadBF16 returns a new vector of the BF16 values at src, widened.
func (s ISA) LoadBF16(src operand.Op) reg.VecVirtual {
	v := s.Vector()
	build.VPMOVZXWD(src, v)
	build.VPSLLD(operand.U8(16), v, v)
	return v
}

// LoadF16 returns a new vector of the F16 values at src, widened.
func (s ISA) LoadF16(src operand.Op) reg.VecVirtual {
	v := s.Vector()
	build.VCVTPH2PS(src, v)
	return v
}

// Predicate is a comparison of floats, as VCMPPS numbers them.
type Predicate uint8

// The comparisons. With a NaN operand, only Unordered and the Not forms hold.
const (
	Equal        Predicate = 0x00
	Unordered    Predicate = 0x03
	Less         Predicate = 0x11
	LessEqual    Predicate = 0x12
	NotLess      Predicate = 0x15
	NotLessEqual Predicate = 0x16
)

// Compare returns a mask of the lanes where "a predicate b" holds; b may be memory.
// The mask is a K register under AVX-512 and a vector under AVX2.
func (s ISA) Compare(a reg.Register, predicate Predicate, b operand.Op) reg.Register {
	var mask reg.Register = build.YMM()
	if s == AVX512 {
		mask = build.K()
	}
	build.VCMPPS(operand.U8(predicate), b, a, mask)
	return mask
}

// Blend overwrites the masked lanes of dst with those of src.
func (s ISA) Blend(mask reg.Register, src operand.Op, dst reg.Register) {
	if s == AVX512 {
		build.VBLENDMPS(src, dst, mask, dst)
		return
	}
	build.VBLENDVPS(mask, src, dst, dst)
}

// JumpIfAny jumps if any lane of the mask is set.
func (s ISA) JumpIfAny(mask reg.Register, label string) {
	if s == AVX512 {
		build.KORTESTW(mask, mask)
	} else {
		build.VTESTPS(mask, mask)
	}
	build.JNZ(operand.LabelRef(label))
}

// Reduce folds v's lanes with op (build.VADDPS, build.VMAXPS, ...), in a fixed
// order, and leaves the result in every lane of v.
func (s ISA) Reduce(op func(...operand.Op), v reg.VecVirtual) {
	s.ReduceDoubles(op, v)
	other := s.Vector()
	build.VPERMILPS(operand.U8(0xB1), v, other)
	op(other, v, v)
}

// ReduceDoubles is Reduce for 64-bit lanes.
func (s ISA) ReduceDoubles(op func(...operand.Op), v reg.VecVirtual) {
	other := s.Vector()
	if s == AVX512 {
		build.VSHUFF32X4(operand.U8(0x4E), v, v, other)
		op(other, v, v)
		build.VSHUFF32X4(operand.U8(0xB1), v, v, other)
	} else {
		build.VPERM2F128(operand.U8(1), v, v, other)
	}
	op(other, v, v)
	build.VPERMILPS(operand.U8(0x4E), v, other)
	op(other, v, v)
}
