package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var int4Kernels = []kernel{
	{"decodeInt4", "dst []float32, codes []byte, scales []float32, zeros []byte, size, rounding int", decodeInt4},
	{"scaleByGroups", "values []float32, groups []int32, scales, zeros []float32", scaleByGroups},
	{"transposeWords", "dst, src []byte, dstStride, srcStride, rows int", transposeWords},
	{"transposeNibbles", "lines *[8][64]byte", transposeNibbles},
}

// decodeInt4 reads a group's sixteen values of code minus zero point as a window onto -15 ... 15.
func decodeInt4(s isa.ISA) reg.Register {
	steps := make([]float32, 31)
	for i := range steps {
		steps[i] = float32(i - 15)
	}
	zeros, centre := isa.Slice("zeros"), build.GP64()
	build.LEAQ(isa.FloatTable(steps...).Offset(4*15), centre)
	return lookUpBlocks(s, []uint32{0, 4, 8, 12, 16, 20, 24, 28}, func(group cursor) reg.Register {
		window := build.GP64()
		build.MOVBQZX(group.at(zeros, 1), window)
		build.ANDQ(operand.U8(15), window)
		build.SHLQ(operand.U8(2), window)
		build.NEGQ(window)
		build.ADDQ(centre, window)
		return window
	})
}

// scaleByGroups looks groups up by permuting one vector of the tables after another, which beats a gather.
// The tables' length is a multiple of every vector's.
func scaleByGroups(s isa.ISA) reg.Register {
	values, groups, scales, zeros, count := isa.Slice("values"), isa.Slice("groups"), isa.Slice("scales"), isa.Slice("zeros"), isa.Len("scales")
	lanes, none := s.Float(float32(s.Lanes)), s.Zero()
	return eachStep("values", s.Lanes, func(i cursor) {
		group, ahead, scale, zero, first := s.Load(i.at(groups, 4)), s.Vector(), s.Zero(), s.Zero(), newCursor()
		build.VCVTDQ2PS(group, ahead)
		first.until(count, s.Lanes, func() {
			reached, found := s.Compare(ahead, isa.NotLess, none), s.Vector()
			build.VPERMPS(first.at(scales, 4), group, found)
			s.Blend(reached, found, scale)
			build.VPERMPS(first.at(zeros, 4), group, found)
			s.Blend(reached, found, zero)
			build.VSUBPS(lanes, ahead, ahead)
		})
		value := s.Load(i.at(values, 4))
		build.VSUBPS(zero, value, value)
		build.VMULPS(scale, value, value)
		build.VMOVUPS(value, i.at(values, 4))
	})
}

// transposeWords turns eight columns into eight rows, a square at a time. It is bound by memory, so both sets use 256 bits.
func transposeWords(isa.ISA) reg.Register {
	dst, src, dstStride, srcStride, rows, i := isa.Slice("dst"), isa.Slice("src"), isa.Int("dstStride"), isa.Int("srcStride"), isa.Int("rows"), newCursor()
	build.ANDQ(operand.I8(-8), rows)
	i.until(rows, 8, func() {
		to := build.GP64()
		build.LEAQ(i.at(dst, 4), to)
		for half := range 2 {
			var v, pairs [4]reg.VecVirtual
			for n := range v {
				v[n], pairs[n] = build.YMM(), build.YMM()
				build.VMOVUPS(src.Offset(16*half), v[n].AsX())
				build.VINSERTF128(operand.U8(1), src.Idx(srcStride, 4).Offset(16*half), v[n], v[n])
				build.ADDQ(srcStride, src.Base)
			}
			for n := 0; n < 4; n += 2 {
				build.VUNPCKLPS(v[n+1], v[n], pairs[n])
				build.VUNPCKHPS(v[n+1], v[n], pairs[n+1])
			}
			for n, unpack := range []func(...operand.Op){build.VUNPCKLPD, build.VUNPCKHPD, build.VUNPCKLPD, build.VUNPCKHPD} {
				unpack(pairs[n/2+2], pairs[n/2], v[n])
				build.VMOVUPS(v[n], operand.Mem{Base: to})
				build.ADDQ(dstStride, to)
				build.SUBQ(srcStride, src.Base)
			}
		}
		build.LEAQ(src.Idx(srcStride, 8), src.Base)
	})
	return i.GPVirtual
}

// transposeNibbles follows its portable twin, with a word to each lane. It returns the bytes of each line that it did.
func transposeNibbles(s isa.ISA) reg.Register {
	const lineBytes = 64
	lines, end, i := isa.Pointer("lines"), build.GP64(), newCursor()
	masks := map[int]reg.VecVirtual{4: s.Bits(0x0000FFFF), 2: s.Bits(0x00FF00FF), 1: s.Bits(0x0F0F0F0F)}
	build.MOVQ(operand.U32(lineBytes), end)
	i.until(end, s.Bytes(), func() {
		var v [8]reg.VecVirtual
		for n := range v {
			v[n] = s.Load(i.at(lines, 1).Offset(n * lineBytes))
		}
		for apart := 4; apart > 0; apart /= 2 {
			for n := range v {
				if n&apart != 0 {
					continue
				}
				differing, shift := s.Vector(), operand.U8(4*apart)
				build.VPSRLD(shift, v[n], differing)
				build.VXORPS(v[n+apart], differing, differing)
				build.VANDPS(masks[apart], differing, differing)
				build.VXORPS(differing, v[n+apart], v[n+apart])
				build.VPSLLD(shift, differing, differing)
				build.VXORPS(differing, v[n], v[n])
			}
		}
		for n := range v {
			build.VMOVUPS(v[n], i.at(lines, 1).Offset(n*lineBytes))
		}
	})
	return i.GPVirtual
}
