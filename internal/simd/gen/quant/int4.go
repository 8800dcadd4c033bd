package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var int4Kernels = []kernel{
	{"decodeInt4", "dst []float32, codes []byte, scales []float32, zeros []byte, size, rounding int", decodeInt4},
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
