package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

// gridTop follows tensor.GridTop.
const gridTop = 15

// spacing emits the set-up of a kernel, and returns the step that takes x, in steps, to its nearest level less zero.
type spacing func(s isa.ISA) func(x, zero vector) vector

func evenSpacing(s isa.ISA) func(x, zero vector) vector {
	origin, top := s.Zero(), s.Float(gridTop)
	return func(x, zero vector) vector {
		level := apply(s, build.VMAXPS, round(s, x), apply(s, build.VSUBPS, origin, zero))
		return apply(s, build.VMINPS, level, apply(s, build.VSUBPS, top, zero))
	}
}

// tableSpacing finds the code one bit at a time, among the bounds that follow the table's levels.
func tableSpacing(s isa.ISA) func(x, zero vector) vector {
	levels := isa.Pointer("table")
	bounds := levels.Offset(4 * (gridTop + 1))
	return func(x, zero vector) vector {
		x, code := apply(s, build.VADDPS, x, zero), s.Zero()
		for bit := uint32(8); bit > 0; bit /= 2 {
			higher := apply(s, build.VPADDD, code, s.Bits(bit))
			s.Blend(s.Compare(lookUp(s, bounds, higher), isa.Less, x), higher, code)
		}
		return apply(s, build.VSUBPS, lookUp(s, levels, code), zero)
	}
}

// lookUp reads a table of 16 floats.
func lookUp(s isa.ISA, table operand.Mem, index vector) vector {
	found := s.Vector()
	build.VPERMPS(table, index, found)
	if s == isa.AVX2 {
		high, isHigh := s.Vector(), s.Vector()
		build.VPERMPS(table.Offset(s.Bytes()), index, high)
		build.VPSLLD(operand.U8(28), index, isHigh)
		s.Blend(isHigh, high, found)
	}
	return found
}

// gridKernel emits a function that updates dst from w, given a way to round to each element's grid.
func gridKernel(
	s isa.ISA, name, scalar string, spacing spacing, update func(dst, w, factor vector, nearest function) vector,
) {
	s.Func(name, "func(dst, w, step, zero []float32, "+scalar+" float32, table *[32]float32)")
	slices := map[string]operand.Mem{}
	for _, parameter := range []string{"dst", "w", "step", "zero"} {
		slices[parameter] = isa.Slice(parameter)
	}
	factor, level := s.BroadcastParam(scalar), spacing(s)
	eachVector(s, isa.Len("dst"), func(l lanes) {
		step, zero := l.load(slices["step"]), l.load(slices["zero"])
		nearest := func(x vector) vector {
			return apply(s, build.VMULPS, level(apply(s, build.VDIVPS, x, step), zero), step)
		}
		l.store(update(l.load(slices["dst"]), l.load(slices["w"]), factor, nearest), slices["dst"])
	})
	isa.Return()
}

func snapKernel(s isa.ISA, name string, spacing spacing) {
	s.Func(name, "func(dst, x []float32, table *[32]float32)")
	dst, x, origin, level := isa.Slice("dst"), isa.Slice("x"), s.Zero(), spacing(s)
	eachVector(s, isa.Len("dst"), func(l lanes) { l.store(level(l.load(x), origin), dst) })
	isa.Return()
}

func grids(s isa.ISA) {
	spacedGrids(s, "Even", evenSpacing)
	spacedGrids(s, "Table", tableSpacing)
}

func spacedGrids(s isa.ISA, kind string, spacing spacing) {
	gridKernel(s, "addError"+kind, "importance", spacing, func(total, w, importance vector, nearest function) vector {
		miss := apply(s, build.VSUBPS, w, nearest(w))
		return apply(s, build.VADDPS, total, apply(s, build.VMULPS, apply(s, build.VMULPS, miss, miss), importance))
	})
	gridKernel(s, "roundShifted"+kind, "scale", spacing, func(shift, w, scale vector, nearest function) vector {
		return apply(s, build.VSUBPS, w, nearest(apply(s, build.VADDPS, w, apply(s, build.VMULPS, shift, scale))))
	})
	snapKernel(s, "snap"+kind, spacing)
	trialKernel(s, "tryGrids"+kind, spacing)
}
