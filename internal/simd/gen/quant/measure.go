package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var measureKernels = []kernel{
	{"skipBelow", "values []float32, limit float32", skipBelow},
	{"distance", "totals *[3]float32, a, b []float32", distance},
	{"blockPeaks", "peaks, a []float32, size int", blockPeaks},
	{"blockErrors", "peaks, a, b []float32, size int", blockErrors},
	{"skipBounded", "peaks, scales, errors []float32, relative, absolute, step float32", skipBounded},
}

const (
	magnitudeBits = 0x7FFFFFFF
	smallestBlock = 32
)

// peakOf returns the lane-wise largest magnitude of some vectors. It compares them as integers, so NaN wins.
func peakOf(count int, magnitude reg.Register, load func(vector int) reg.VecVirtual) reg.VecVirtual {
	peak := load(0)
	build.VANDPS(magnitude, peak, peak)
	for vector := 1; vector < count; vector++ {
		v := load(vector)
		build.VANDPS(magnitude, v, v)
		build.VPMAXUD(v, peak, peak)
	}
	return peak
}

// skipBelow stops at the first step that holds a value not below the limit.
func skipBelow(s isa.ISA) reg.Register {
	const vectors = 4
	values, limit := isa.Slice("values"), s.BroadcastParam("limit")
	magnitude, found := s.Bits(magnitudeBits), isa.NewLabel("found")
	done := eachStep("values", vectors*s.Lanes, func(i cursor) {
		peak := peakOf(vectors, magnitude, func(n int) reg.VecVirtual {
			return s.Load(i.at(values, 4).Offset(n * s.Bytes()))
		})
		s.JumpIfAny(s.Compare(peak, isa.NotLess, limit), found)
	})
	build.Label(found)
	return done
}

// distance keeps several sets of totals, so that an addition need not wait for the last.
func distance(s isa.ISA) reg.Register {
	a, b, magnitude := isa.Slice("a"), isa.Slice("b"), s.Bits(magnitudeBits)
	sets := make([][3]reg.VecVirtual, 4)
	for n := range sets {
		sets[n] = [3]reg.VecVirtual{s.Zero(), s.Zero(), s.Zero()}
	}
	done := eachStep("a", len(sets)*s.Lanes, func(i cursor) {
		for n, totals := range sets {
			value, difference := s.Load(i.at(a, 4).Offset(n*s.Bytes())), s.Vector()
			build.VSUBPS(i.at(b, 4).Offset(n*s.Bytes()), value, difference)
			build.VFMADD231PS(difference, difference, totals[0])
			build.VFMADD231PS(value, value, totals[1])
			build.VANDPS(magnitude, difference, difference)
			build.VPMAXUD(difference, totals[2], totals[2])
		}
	})
	totals := isa.Pointer("totals")
	for n, fold := range []func(...operand.Op){build.VADDPS, build.VADDPS, build.VPMAXUD} {
		total := sets[0][n]
		for _, set := range sets[1:] {
			fold(set[n], total, total)
		}
		s.Reduce(fold, total)
		build.VMOVSS(total.AsX(), totals.Offset(4*n))
	}
	return done
}

func blockPeaks(s isa.ISA) reg.Register {
	a := isa.Slice("a")
	return eachBlockPeak(s, func(i cursor, offset int) reg.VecVirtual { return s.Load(i.at(a, 4).Offset(offset)) })
}

func blockErrors(s isa.ISA) reg.Register {
	a, b := isa.Slice("a"), isa.Slice("b")
	return eachBlockPeak(s, func(i cursor, offset int) reg.VecVirtual {
		v := s.Load(i.at(a, 4).Offset(offset))
		build.VSUBPS(i.at(b, 4).Offset(offset), v, v)
		return v
	})
}

func eachBlockPeak(s isa.ISA, load func(i cursor, offset int) reg.VecVirtual) reg.Register {
	peaks, size, magnitude, i := isa.Slice("peaks"), isa.Int("size"), s.Bits(magnitudeBits), newCursor()
	return eachStep("peaks", 1, func(block cursor) {
		peak := s.Zero()
		i.until(i.plus(size), smallestBlock, func() {
			part := peakOf(smallestBlock/s.Lanes, magnitude, func(n int) reg.VecVirtual { return load(i, n*s.Bytes()) })
			build.VPMAXUD(part, peak, peak)
		})
		s.Reduce(build.VPMAXUD, peak)
		build.VMOVSS(peak.AsX(), block.at(peaks, 4))
	})
}

// skipBounded stops at the first vector that holds a block outside its bound.
func skipBounded(s isa.ISA) reg.Register {
	peaks, scales, errors := isa.Slice("peaks"), isa.Slice("scales"), isa.Slice("errors")
	relative, absolute, step := s.BroadcastParam("relative"), s.BroadcastParam("absolute"), s.BroadcastParam("step")
	magnitude, found := s.Bits(magnitudeBits), isa.NewLabel("found")
	done := eachStep("peaks", s.Lanes, func(i cursor) {
		peak, drift, limit := s.Load(i.at(peaks, 4)), s.Load(i.at(scales, 4)), s.Vector()
		build.VMULPS(relative, peak, limit)
		build.VADDPS(absolute, limit, limit)
		build.VSUBPS(peak, drift, drift)
		build.VANDPS(magnitude, drift, drift)
		s.JumpIfAny(s.Compare(drift, isa.NotLess, limit), found)
		build.VMULPS(step, peak, peak)
		build.VADDPS(peak, limit, limit)
		s.JumpIfAny(s.Compare(s.Load(i.at(errors, 4)), isa.NotLess, limit), found)
	})
	build.Label(found)
	return done
}
