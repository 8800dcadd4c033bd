// Command quant generates the kernels of casts, quantized formats and their checks.
//
// Each kernel works on the leading whole vectors (or blocks) of its slices and returns how
// many elements (or blocks) that was. Its caller in package simd has checked the lengths.
package main

import (
	"flag"
	"log"
	"slices"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

const lineBytes = 64

type kernel struct {
	name, params string
	// emit writes the body and returns the register that holds the result.
	emit func(s isa.ISA) reg.Register
}

func main() {
	dispatch := flag.String("dispatch", "", "path of the dispatch files, less their _amd64.go and _other.go")
	kernels := slices.Concat(castKernels, measureKernels, fp8Kernels, nibbleKernels, int4Kernels)
	for _, k := range kernels {
		for _, s := range isa.All {
			s.Func(k.name, "func("+k.params+") int")
			build.Store(k.emit(s), build.ReturnIndex(0))
			isa.Return()
		}
	}
	isa.Generate()
	if err := writeDispatch(*dispatch, kernels); err != nil {
		log.Fatal(err)
	}
}

// cursor is an element index that several slices share, so that a loop has one counter.
type cursor struct{ reg.GPVirtual }

func newCursor() cursor {
	i := build.GP64()
	build.XORQ(i, i)
	return cursor{i}
}

// at addresses the cursor's element in a slice of elements of a size.
func (c cursor) at(slice operand.Mem, size uint8) operand.Mem { return slice.Idx(c.GPVirtual, size) }

// until repeats body, moving on by step, while the cursor is short of end.
func (c cursor) until(end reg.Register, step int, body func()) {
	top, done := isa.NewLabel("loop"), isa.NewLabel("done")
	build.CMPQ(c.GPVirtual, end)
	build.JGE(operand.LabelRef(done))
	build.Label(top)
	body()
	build.ADDQ(operand.U32(step), c.GPVirtual)
	build.CMPQ(c.GPVirtual, end)
	build.JL(operand.LabelRef(top))
	build.Label(done)
}

// plus returns a new register with the cursor's index plus n.
func (c cursor) plus(n reg.Register) reg.Register {
	sum := build.GP64()
	build.LEAQ(operand.Mem{Base: n}.Idx(c.GPVirtual, 1), sum)
	return sum
}

// wholeSteps returns the length of a slice parameter, rounded down to a multiple of step, a power of two.
func wholeSteps(slice string, step int) reg.Register {
	length := isa.Len(slice)
	build.ANDQ(operand.I8(-step), length)
	return length
}

// eachStep runs body on every whole step of a slice parameter and returns the elements done.
func eachStep(slice string, step int, body func(i cursor)) reg.Register {
	i := newCursor()
	i.until(wholeSteps(slice, step), step, func() { body(i) })
	return i.GPVirtual
}

// fetchAhead asks for stored bytes that a later call will read. The CPU's own prefetcher stops at the end
// of each page, and is idle while the caller works on a tile. No address makes the instruction fault.
func fetchAhead(stored operand.Mem) {
	const distance = 8192
	build.PREFETCHT0(stored.Offset(distance))
}

// choose emits one copy of body for each value of an int parameter, and returns the result of the one that ran.
func choose(param string, values int, body func(value int) reg.Register) reg.Register {
	chosen, result, end := isa.Int(param), build.GP64(), isa.NewLabel("chosen")
	for value := range values - 1 {
		next := isa.NewLabel("otherwise")
		build.CMPQ(chosen, operand.U8(value))
		build.JNE(operand.LabelRef(next))
		build.MOVQ(body(value), result)
		build.JMP(operand.LabelRef(end))
		build.Label(next)
	}
	build.MOVQ(body(values-1), result)
	build.Label(end)
	return result
}
