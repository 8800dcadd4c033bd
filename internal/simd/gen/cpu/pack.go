package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

const cacheLine = 64

// byteStride loads a parameter that counts 32-bit words, in bytes.
func byteStride(name string) reg.Register {
	stride := isa.Int(name)
	build.SHLQ(operand.U8(2), stride)
	return stride
}

// rowsAhead is how far spread's prefetching runs before its reading.
const rowsAhead = 8

func (m multiplier) spread() {
	m.Func("spread"+m.kind, "func(panels *float32, panelStride int, rows *float32, rowStride, steps, count int)")
	panels, panelStride := isa.Pointer("panels"), byteStride("panelStride")
	rows, rowStride := isa.Pointer("rows"), byteStride("rowStride")
	words := func(row, _ operand.Mem) reg.Physical {
		build.VMOVUPS(row, m.register(0))
		return m.register(0)
	}
	if m.depth == 2 {
		words = pairRows()
	}
	isa.Loop(isa.Int("steps"), 1, func() {
		dst, src, ahead := address(panels), address(rows), address(rows.Idx(rowStride, rowsAhead))
		isa.Loop(isa.Int("count"), 1, func() {
			for at := 0; at < m.vectors*m.Bytes(); at += m.Bytes() {
				build.VMOVUPS(words(src.Offset(at), src.Idx(rowStride, 1).Offset(at)), dst.Offset(at))
				if at%cacheLine == 0 {
					for _, row := range []operand.Mem{ahead, ahead.Idx(rowStride, 1)}[:m.depth] {
						build.PREFETCHT1(row.Offset(at))
					}
				}
			}
			isa.Advance(src, m.vectors*m.Bytes())
			isa.Advance(ahead, m.vectors*m.Bytes())
			build.ADDQ(panelStride, dst.Base)
		})
		isa.Advance(panels, m.vectors*m.Bytes())
		build.LEAQ(rows.Idx(rowStride, uint8(m.depth)), rows.Base)
	})
	isa.Return()
}

func transposeBand(s isa.ISA) {
	s.Func("transposeBand", "func(dst []float32, dstStride int, src []float32, srcStride, columns int)",
		"transposes as many rows as a vector has lanes, for whole vectors of columns.")
	dst, src := isa.Slice("dst"), isa.Slice("src")
	dstStride, srcStride := byteStride("dstStride"), byteStride("srcStride")
	nextBand := build.GP64()
	build.IMUL3Q(operand.U8(s.Lanes), srcStride, nextBand)
	isa.Loop(isa.Int("columns"), s.Lanes, func() {
		rows, row := make([]vector, s.Lanes), address(src)
		for i := range rows {
			rows[i] = s.Load(row)
			build.PREFETCHT1(row.Idx(nextBand, 1)) // rows are too short for the hardware to get ahead
			build.ADDQ(srcStride, row.Base)
		}
		for _, column := range transposed(s, rows) {
			build.VMOVUPS(column, dst)
			build.ADDQ(dstStride, dst.Base)
		}
		isa.Advance(src, s.Bytes())
	})
	isa.Return()
}

// transposed transposes each 4x4 block within 128-bit lanes, and then the blocks themselves.
func transposed(s isa.ISA, rows []vector) []vector {
	shuffle := func(op instruction, order operand.U8) instruction {
		return func(operands ...operand.Op) { op(append([]operand.Op{order}, operands...)...) }
	}
	// exchange replaces each two rows that lie distance apart by two mixtures of them.
	exchange := func(distance int, low, high instruction) {
		for i := range rows {
			if a, j := rows[i], i+distance; i&distance == 0 {
				rows[i], rows[j] = apply(s, low, a, rows[j]), apply(s, high, a, rows[j])
			}
		}
	}
	exchange(2, build.VUNPCKLPS, build.VUNPCKHPS)
	exchange(1, build.VUNPCKLPS, build.VUNPCKHPS)
	if s == isa.AVX2 {
		permute := func(o ...operand.Op) { build.VPERM2F128(o[0], o[1], o[2], o[3]) }
		exchange(4, shuffle(permute, 0x20), shuffle(permute, 0x31))
		return rows
	}
	for _, distance := range []int{4, 8} {
		exchange(distance, shuffle(build.VSHUFF32X4, 0x88), shuffle(build.VSHUFF32X4, 0xDD))
	}
	return rows
}

func prefetch() {
	build.TEXT("prefetch", build.NOSPLIT, "func(memory []byte)")
	build.Pragma("noescape")
	memory, size := isa.Slice("memory"), isa.Len("memory")
	build.ADDQ(operand.U8(cacheLine), size) // an unaligned slice reaches into one more line
	isa.Loop(size, cacheLine, func() {
		build.PREFETCHT1(memory)
		isa.Advance(memory, cacheLine)
	})
	build.RET()
}
