package main

import (
	"math"
	"slices"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

type (
	vector = reg.VecVirtual
	// instruction is an avo function such as build.VADDPS.
	instruction = func(...operand.Op)
)

// lanes is one turn of a loop over slices of floats.
type lanes struct {
	isa.ISA
	index reg.Register
	mask  reg.Register // the lanes in use, or nil for all
}

// wholeVectors emits body for the whole vectors among count elements. The rest stay in count.
func wholeVectors(s isa.ISA, count reg.Register, body func(lanes)) lanes {
	l := lanes{ISA: s, index: build.GP64()}
	build.XORQ(l.index, l.index)
	isa.Loop(count, s.Lanes, func() {
		body(l)
		build.ADDQ(operand.U8(s.Lanes), l.index)
	})
	return l
}

// eachVector is wholeVectors followed by a masked turn, so that an element's result does not
// depend on where in a slice it lies.
func eachVector(s isa.ISA, count reg.Register, body func(lanes)) {
	l, done := wholeVectors(s, count, body), isa.NewLabel("done")
	build.TESTQ(count, count)
	build.JZ(operand.LabelRef(done))
	l.mask = firstLanes(s, count)
	body(l)
	build.Label(done)
}

// firstLanes returns the mask of the first count lanes. Under AVX2 it clobbers count.
func firstLanes(s isa.ISA, count reg.Register) reg.Register {
	bits := build.GP64()
	if s == isa.AVX512 {
		mask := build.K()
		build.XORQ(bits, bits)
		build.BTSQ(count, bits)
		build.DECQ(bits)
		build.KMOVD(bits.As32(), mask)
		return mask
	}
	onesThenZeros := append(slices.Repeat([]uint32{math.MaxUint32}, s.Lanes), make([]uint32, s.Lanes)...)
	build.LEAQ(isa.Table(onesThenZeros...), bits)
	build.NEGQ(count)
	return s.Load(operand.Mem{Base: bits, Index: count, Scale: 4, Disp: s.Bytes()})
}

// load reads this turn's elements. Lanes not in use are zero.
func (l lanes) load(slice operand.Mem) vector {
	v, at := l.Vector(), slice.Idx(l.index, 4)
	switch {
	case l.mask == nil:
		build.VMOVUPS(at, v)
	case l.ISA == isa.AVX512:
		build.VMOVUPS_Z(at, l.mask, v)
	default:
		build.VMASKMOVPS(at, l.mask, v)
	}
	return v
}

func (l lanes) store(v reg.Register, slice operand.Mem) {
	switch at := slice.Idx(l.index, 4); {
	case l.mask == nil:
		build.VMOVUPS(v, at)
	case l.ISA == isa.AVX512:
		build.VMOVUPS(v, l.mask, at)
	default:
		build.VMASKMOVPS(v, l.mask, at)
	}
}

// fold combines v into the lanes of total that are in use.
func (l lanes) fold(op instruction, v, total vector) {
	if l.mask == nil {
		op(v, total, total)
		return
	}
	l.Blend(l.mask, apply(l.ISA, op, total, v), total)
}

// apply returns a new vector of "a op b".
func apply(s isa.ISA, op instruction, a, b operand.Op) vector {
	v := s.Vector()
	op(b, a, v)
	return v
}

// returnFolded ends a function that returns the fold of total's lanes.
func returnFolded(s isa.ISA, op instruction, total vector) {
	s.Reduce(op, total)
	result, err := build.ReturnIndex(0).Resolve()
	if err != nil {
		panic(err)
	}
	build.VMOVSS(total.AsX(), result.Addr)
	isa.Return()
}

// constant yields a vector that must not be overwritten.
type constant func() vector

// hoist loads a constant before a loop, or, under AVX2 with its few registers, at each use.
func hoist(s isa.ISA, value float32) constant {
	if s == isa.AVX2 {
		return func() vector { return s.Float(value) }
	}
	v := s.Float(value)
	return func() vector { return v }
}

// polynomial returns an emitter of the polynomial with these coefficients, highest power first.
func polynomial(s isa.ISA, coefficients ...float32) func(x vector) vector {
	var constants []constant
	for _, value := range coefficients[1:] {
		constants = append(constants, hoist(s, value))
	}
	return func(x vector) vector {
		sum := s.Float(coefficients[0])
		for _, c := range constants {
			build.VFMADD213PS(c(), x, sum)
		}
		return sum
	}
}
