package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

// trialVectors is how many vectors of candidate grids run side by side. With two weights at a time, that makes
// eight independent sums, which hides the latency of a fused multiply-add.
const trialVectors = 4

// trialKernel emits the twin of spacing.tryGrids.
func trialKernel(s isa.ISA, name string, spacing spacing) {
	s.Func(name, "func(errors, losses, weights, feedback, grids []float32, table *[32]float32)")
	first, losses, weights := isa.Slice("errors"), isa.Slice("losses"), isa.Slice("weights")
	feedback, grids, level := isa.Slice("feedback"), isa.Slice("grids"), spacing(s)
	rowBytes := trialVectors * s.Bytes()
	current := operand.Mem{Base: build.GP64()}
	build.MOVQ(first.Base, current.Base)

	isa.Loop(isa.Len("weights"), 4, func() {
		addEarlierErrors(s, first, current, weights, feedback)
		for v := range trialVectors {
			at := v * s.Bytes()
			step, inverse, zero := grids.Offset(at), grids.Offset(rowBytes+at), s.Load(grids.Offset(2*rowBytes+at))
			// round takes the target of one weight of the pair, and returns the weight's error.
			round := func(member int, target vector) vector {
				point := apply(s, build.VMULPS, level(apply(s, build.VMULPS, target, inverse), zero), step)
				miss := apply(s, build.VMULPS, apply(s, build.VSUBPS, target, point), s.Broadcast(feedback.Offset(4*member)))
				loss := s.Load(losses.Offset(at))
				build.VFMADD231PS(miss, miss, loss)
				build.VMOVUPS(loss, losses.Offset(at))
				err := apply(s, build.VSUBPS, s.Broadcast(weights.Offset(8*member)), point)
				build.VMOVUPS(err, current.Offset(member*rowBytes+at))
				return err
			}
			err, second := round(0, s.Load(current.Offset(at))), s.Load(current.Offset(rowBytes+at))
			build.VFMADD231PS(s.Broadcast(feedback.Offset(8)), err, second)
			round(1, second)
		}
		isa.Advance(feedback, 12)
		isa.Advance(weights, 16)
		isa.Advance(current, 2*rowBytes)
	})
	isa.Return()
}

// addEarlierErrors leaves the targets of a pair of weights in the two rows at current, and moves feedback past
// the coefficients that it used.
func addEarlierErrors(s isa.ISA, first, current, weights, feedback operand.Mem) {
	var sums [2][trialVectors]vector
	for member := range sums {
		for v := range trialVectors {
			sums[member][v] = s.Broadcast(weights.Offset(8*member + 4))
		}
	}
	earlier, top, done := operand.Mem{Base: build.GP64()}, isa.NewLabel("loop"), isa.NewLabel("done")
	build.MOVQ(first.Base, earlier.Base)
	build.CMPQ(earlier.Base, current.Base)
	build.JE(operand.LabelRef(done))
	build.Label(top)
	coefficients := [2]vector{s.Broadcast(feedback), s.Broadcast(feedback.Offset(4))}
	for v := range trialVectors {
		err := s.Load(earlier.Offset(v * s.Bytes()))
		build.VFMADD231PS(coefficients[0], err, sums[0][v])
		build.VFMADD231PS(coefficients[1], err, sums[1][v])
	}
	isa.Advance(feedback, 8)
	isa.Advance(earlier, trialVectors*s.Bytes())
	build.CMPQ(earlier.Base, current.Base)
	build.JNE(operand.LabelRef(top))
	build.Label(done)
	for member := range sums {
		for v, sum := range sums[member] {
			build.VMOVUPS(sum, current.Offset((member*trialVectors+v)*s.Bytes()))
		}
	}
}
