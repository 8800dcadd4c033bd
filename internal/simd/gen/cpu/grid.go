package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

// gridTop follows tensor.GridTop.
const gridTop = 15

// gridKernel emits a function that updates dst from w, given a way to round to each element's grid.
func gridKernel(s isa.ISA, name, scalar string, update func(dst, w, factor vector, nearest function) vector) {
	s.Func(name, "func(dst, w, step, zero []float32, "+scalar+" float32)")
	slices := map[string]operand.Mem{}
	for _, parameter := range []string{"dst", "w", "step", "zero"} {
		slices[parameter] = isa.Slice(parameter)
	}
	factor, origin, top := s.BroadcastParam(scalar), s.Zero(), s.Float(gridTop)
	eachVector(s, isa.Len("dst"), func(l lanes) {
		step, zero := l.load(slices["step"]), l.load(slices["zero"])
		nearest := func(x vector) vector {
			level := round(s, apply(s, build.VDIVPS, x, step))
			level = apply(s, build.VMAXPS, level, apply(s, build.VSUBPS, origin, zero))
			level = apply(s, build.VMINPS, level, apply(s, build.VSUBPS, top, zero))
			return apply(s, build.VMULPS, level, step)
		}
		l.store(update(l.load(slices["dst"]), l.load(slices["w"]), factor, nearest), slices["dst"])
	})
	isa.Return()
}

func grids(s isa.ISA) {
	gridKernel(s, "addError", "importance", func(total, w, importance vector, nearest function) vector {
		miss := apply(s, build.VSUBPS, w, nearest(w))
		return apply(s, build.VADDPS, total, apply(s, build.VMULPS, apply(s, build.VMULPS, miss, miss), importance))
	})
	gridKernel(s, "roundShifted", "scale", func(shift, w, scale vector, nearest function) vector {
		return apply(s, build.VSUBPS, w, nearest(apply(s, build.VADDPS, w, apply(s, build.VMULPS, shift, scale))))
	})
}
