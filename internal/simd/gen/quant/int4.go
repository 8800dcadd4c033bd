package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var int4Kernels = []kernel{
	{"decodeInt4", "dst []float32, codes []byte, scales []float32, zeros []byte, size, rounding int", decodeInt4},
	{"scaleByGroups", "values []float32, groups []int32, table []uint32", scaleByGroups},
	{"copyLines", "dst, src []byte, dstStride, srcStride, count int", copyLines},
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
	return lookUpBlocks(s, lowNibbleFirst, func(group cursor) reg.Register {
		window := build.GP64()
		build.MOVBQZX(group.at(zeros, 1), window)
		build.ANDQ(operand.U8(15), window)
		build.SHLQ(operand.U8(2), window)
		build.NEGQ(window)
		build.ADDQ(centre, window)
		return window
	})
}

// scaleByGroups takes a table of scales, each with its zero point in the low four bits. 32 divides its length.
func scaleByGroups(s isa.ISA) reg.Register {
	values, groups, lookUp, nibble := isa.Slice("values"), isa.Slice("groups"), groupLookup(s), s.Bits(15)
	return eachStep("values", s.Lanes, func(i cursor) {
		scale, zero, value := lookUp(s.Load(i.at(groups, 4))), s.Vector(), s.Load(i.at(values, 4))
		build.VANDPS(nibble, scale, zero)
		build.VXORPS(zero, scale, scale)
		build.VCVTDQ2PS(zero, zero)
		build.VSUBPS(zero, value, value)
		build.VMULPS(scale, value, value)
		build.VMOVUPS(value, i.at(values, 4))
	})
}

// groupLookup returns the step that reads scaleByGroups' table. It permutes one part
// of the table after another, which beats a gather while the parts are few.
func groupLookup(s isa.ISA) func(group reg.VecVirtual) reg.VecVirtual {
	partSize := s.Lanes
	if s == isa.AVX512 {
		partSize *= 2
	}
	table, count, step := isa.Slice("table"), isa.Len("table"), s.Bits(uint32(partSize))
	return func(group reg.VecVirtual) reg.VecVirtual {
		entry, first := s.Zero(), newCursor()
		// group counts from the part in hand, so it is negative once its own has passed.
		first.until(count, partSize, func() {
			found := s.Load(first.at(table, 4))
			if s == isa.AVX512 {
				isHere := build.K()
				build.VPERMT2PS(first.at(table, 4).Offset(s.Bytes()), group, found)
				build.VPCMPUD(operand.U8(1), step, group, isHere) // less than
				s.Blend(isHere, found, entry)
			} else {
				build.VPERMPS(found, group, found)
				build.VBLENDVPS(group, entry, found, entry)
			}
			build.VPSUBD(step, group, group)
		})
		return entry
	}
}

// copyLines also asks for the count lines that follow, which no prefetcher would find so far apart.
func copyLines(s isa.ISA) reg.Register {
	dst, src, dstStride, srcStride := isa.Slice("dst"), isa.Slice("src"), isa.Int("dstStride"), isa.Int("srcStride")
	count, i := isa.Int("count"), newCursor()
	ahead := isa.Int("count")
	build.IMULQ(srcStride, ahead)
	i.until(count, 1, func() {
		build.PREFETCHT1(src.Idx(ahead, 1).Offset(lineBytes - 1))
		for offset := 0; offset < lineBytes; offset += s.Bytes() {
			build.VMOVUPS(s.Load(src.Offset(offset)), dst.Offset(offset))
		}
		build.ADDQ(srcStride, src.Base)
		build.ADDQ(dstStride, dst.Base)
	})
	return i.GPVirtual
}

// transposeWords turns eight columns into eight rows, a square at a time. It is bound by memory, so both sets use 256
// bits.
func transposeWords(isa.ISA) reg.Register {
	dst, src, dstStride, srcStride := isa.Slice("dst"), isa.Slice("src"), isa.Int("dstStride"), isa.Int("srcStride")
	rows, i := isa.Int("rows"), newCursor()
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
			unpacks := []func(...operand.Op){build.VUNPCKLPD, build.VUNPCKHPD, build.VUNPCKLPD, build.VUNPCKHPD}
			for n, unpack := range unpacks {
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
