package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

// tileRows is kernel.TileRows.
const tileRows = 6

// multiplier is a micro-kernel of the matrix product. It keeps a tile of tileRows by so many
// vectors in registers. They are assigned by hand, because dotPairs has to know their numbers.
type multiplier struct {
	isa.ISA
	kind        string
	vectors     int
	depth       int // elements in a word
	multiplyAdd func(a, b, sum reg.Physical)
}

var (
	paired      = multiplier{isa.AVX512, "Pairs", 4, 2, dotPairs}
	multipliers = []multiplier{{isa.AVX2, "", 2, 1, fusedMultiplyAdd}, {isa.AVX512, "", 4, 1, fusedMultiplyAdd}, paired}
)

func fusedMultiplyAdd(a, b, sum reg.Physical) { build.VFMADD231PS(a, b, sum) }

func (m multiplier) register(number int) reg.Physical {
	if m.ISA == isa.AVX512 {
		return reg.Vector.Lookup(reg.Index(number), reg.S512)
	}
	return reg.Vector.Lookup(reg.Index(number), reg.S256)
}

func (m multiplier) sum(row, v int) reg.Physical { return m.register(row*m.vectors + v) }
func (m multiplier) right(v int) reg.Physical    { return m.sum(tileRows, v) }
func (m multiplier) left(row int) reg.Physical   { return m.sum(tileRows+1, row%m.vectors) }

func (m multiplier) eachSum(rows int, emit func(row, v int)) {
	for row := range rows {
		for v := range m.vectors {
			emit(row, v)
		}
	}
}

func (m multiplier) zero(row, v int) { build.VXORPS(m.sum(row, v), m.sum(row, v), m.sum(row, v)) }

// strided addresses the rows of a tile from two pointers.
type strided struct {
	top, middle operand.Mem
	stride      reg.Register
}

func rowsOf(pointer, stride string) strided {
	s := strided{top: isa.Pointer(pointer), stride: byteStride(stride)}
	s.middle = address(s.top.Idx(s.stride, 2))
	build.ADDQ(s.stride, s.middle.Base)
	return s
}

func (s strided) row(i int) operand.Mem {
	base := []operand.Mem{s.top, s.middle}[i/3]
	if i%3 == 0 {
		return base
	}
	return base.Idx(s.stride, uint8(i%3))
}

func (m multiplier) multiply() {
	m.Func("multiply"+m.kind,
		"func(c, a, b *float32, ahead *byte, cStride, aStride, aheadStride, rows, columns, steps int, accumulate bool)")
	c, a, b := rowsOf("c", "cStride"), rowsOf("a", "aStride"), isa.Pointer("b")
	below := address(a.middle.Idx(a.stride, 2))
	build.ADDQ(a.stride, below.Base)
	ahead, aheadStride := isa.Pointer("ahead"), isa.Int("aheadStride")
	height, steps := isa.Int("rows"), isa.Int("steps")
	accumulate := build.Load(build.Param("accumulate"), build.GP8())
	// tile emits the code for so many rows, of the vectors that part has.
	tile := func(part multiplier, rows int) {
		part.eachSum(rows, func(row, v int) {
			part.zero(row, v)
			if v*m.Bytes()%cacheLine == 0 {
				build.PREFETCHT0(c.row(row).Offset(v * m.Bytes()))
			}
		})
		part.sumSteps(rows, a, b, steps, func() {
			// The rows below this tile's come next, and they follow it in memory.
			build.PREFETCHT1(below)
			isa.Advance(below, 4*tileRows)
			build.PREFETCHT1(ahead)
			build.ADDQ(aheadStride, ahead.Base)
			isa.Advance(b, m.vectors*m.Bytes())
		})
		part.storeSums(rows, c, accumulate)
		isa.Return()
	}
	for rows := tileRows; rows > 0; rows-- {
		shorter := isa.NewLabel("shorter")
		build.CMPQ(height, operand.U8(rows))
		build.JNE(operand.LabelRef(shorter))
		// A tile that is both short and narrow is too rare to be worth code of its own.
		for vectors := 1; rows == tileRows && vectors < m.vectors; vectors++ {
			narrow, wider := m, isa.NewLabel("wider")
			narrow.vectors = vectors
			build.CMPQ(isa.Int("columns"), operand.U8(vectors*m.Lanes))
			build.JG(operand.LabelRef(wider))
			tile(narrow, rows)
			build.Label(wider)
		}
		tile(m, rows)
		build.Label(shorter)
	}
	build.RET()
}

func (m multiplier) sumSteps(rows int, a strided, b operand.Mem, steps reg.Register, advance func()) {
	top := isa.NewLabel("step")
	build.Label(top)
	for v := range m.vectors {
		build.VMOVUPS(b.Offset(v*m.Bytes()), m.right(v))
	}
	m.eachSum(rows, func(row, v int) {
		if v == 0 {
			build.VBROADCASTSS(a.row(row), m.left(row))
		}
		m.multiplyAdd(m.right(v), m.left(row), m.sum(row, v))
	})
	advance()
	isa.Advance(a.top, 4)
	isa.Advance(a.middle, 4)
	build.DECQ(steps)
	build.JNZ(operand.LabelRef(top))
}

func (m multiplier) storeSums(rows int, c strided, accumulate reg.Register) {
	store := isa.NewLabel("store")
	build.TESTB(accumulate, accumulate)
	build.JZ(operand.LabelRef(store))
	m.eachSum(rows, func(row, v int) { build.VADDPS(c.row(row).Offset(v*m.Bytes()), m.sum(row, v), m.sum(row, v)) })
	build.Label(store)
	m.eachSum(rows, func(row, v int) { build.VMOVUPS(m.sum(row, v), c.row(row).Offset(v*m.Bytes())) })
}

func (m multiplier) spin() {
	m.Func("spin"+m.kind, "func(steps int)",
		"does a full tile's arithmetic without touching memory, to measure the core's peak.")
	m.eachSum(tileRows+2, m.zero)
	isa.Loop(isa.Int("steps"), 1, func() {
		m.eachSum(tileRows, func(row, v int) { m.multiplyAdd(m.right(v), m.left(row), m.sum(row, v)) })
	})
	isa.Return()
}
