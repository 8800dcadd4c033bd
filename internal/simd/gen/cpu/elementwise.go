package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

const signBit = 1 << 31

// unary emits a kernel from src to dst. prepare runs once, before the loop.
func unary(s isa.ISA, name, scalars string, prepare func() function) {
	s.Func(name, "func(dst, src []float32"+scalars+")")
	dst, src, f := isa.Slice("dst"), isa.Slice("src"), prepare()
	eachVector(s, isa.Len("dst"), func(l lanes) { l.store(f(l.load(src)), dst) })
	isa.Return()
}

// combiner emits a function of two vectors.
type combiner func(a, b vector) vector

func binary(s isa.ISA, name, scalars string, prepare func() combiner) {
	s.Func(name, "func(dst, a, b []float32"+scalars+")")
	dst, a, b, f := isa.Slice("dst"), isa.Slice("a"), isa.Slice("b"), prepare()
	eachVector(s, isa.Len("dst"), func(l lanes) { l.store(f(l.load(a), l.load(b)), dst) })
	isa.Return()
}

func elementwise(s isa.ISA) {
	bitwise := func(op instruction, bits uint32) func() function {
		return func() function {
			mask := s.Bits(bits)
			return func(x vector) vector { return apply(s, op, x, mask) }
		}
	}
	unary(s, "neg", "", bitwise(build.VXORPS, signBit))
	unary(s, "abs", "", bitwise(build.VANDPS, signBit-1))
	unary(s, "exp", "", func() function { return exponential(s) })
	unary(s, "sigmoid", "", func() function { return logistic(s, false) })
	unary(s, "silu", "", func() function { return logistic(s, true) })
	unary(s, "tanh", "", func() function { return hyperbolicTangent(s) })
	unary(s, "round", "", func() function { return func(x vector) vector { return round(s, x) } })
	unary(s, "sqrt", "", func() function {
		return func(x vector) vector {
			build.VSQRTPS(x, x)
			return x
		}
	})
	unary(s, "affine", ", scale, shift float32", func() function {
		scale, shift := s.BroadcastParam("scale"), s.BroadcastParam("shift")
		return func(x vector) vector {
			build.VFMADD213PS(shift, scale, x)
			return x
		}
	})

	for _, op := range []struct {
		name string
		emit instruction
	}{
		{"add", build.VADDPS}, {"sub", build.VSUBPS}, {"mul", build.VMULPS}, {"div", build.VDIVPS},
		{"minimum", keepingNaN(s, build.VMINPS)}, {"maximum", keepingNaN(s, build.VMAXPS)},
	} {
		binary(s, op.name, "", func() combiner { return func(a, b vector) vector { return apply(s, op.emit, a, b) } })
	}

	s.Func("fill", "func(dst []float32, value float32)")
	dst, value := isa.Slice("dst"), s.BroadcastParam("value")
	eachVector(s, isa.Len("dst"), func(l lanes) { l.store(value, dst) })
	isa.Return()
}

// keepingNaN mends VMINPS or VMAXPS, which pass on a NaN only from their first operand.
func keepingNaN(s isa.ISA, op instruction) instruction {
	return func(operands ...operand.Op) {
		second := operands[1].(reg.Register)
		result := apply(s, op, second, operands[0])
		s.Blend(s.Compare(second, isa.Unordered, second), second, result)
		build.VMOVAPS(result, operands[2])
	}
}

// selections emits the kernels that read or write Bools. They handle whole vectors only.
func selections(s isa.ISA) {
	for _, comparison := range []struct {
		name      string
		predicate isa.Predicate
	}{{"equal", isa.Equal}, {"less", isa.Less}, {"lessEqual", isa.LessEqual}} {
		s.Func(comparison.name, "func(dst []byte, a, b []float32)")
		dst, a, b, ones := isa.Slice("dst"), isa.Slice("a"), isa.Slice("b"), s.Bits(0x01010101)
		wholeVectors(s, isa.Len("dst"), func(l lanes) {
			storeTruths(s, s.Compare(l.load(a), comparison.predicate, l.load(b)), ones, dst.Idx(l.index, 1))
		})
		isa.Return()
	}

	s.Func("where", "func(dst []float32, cond []byte, a, b []float32)")
	dst, cond, a, b, zero := isa.Slice("dst"), isa.Slice("cond"), isa.Slice("a"), isa.Slice("b"), s.Zero()
	wholeVectors(s, isa.Len("dst"), func(l lanes) {
		truths, chosen := s.Vector(), l.load(a)
		build.VPMOVZXBD(cond.Idx(l.index, 1), truths)
		build.VCVTDQ2PS(truths, truths)
		s.Blend(s.Compare(truths, isa.Equal, zero), l.load(b), chosen)
		l.store(chosen, dst)
	})
	isa.Return()
}

func storeTruths(s isa.ISA, mask reg.Register, ones vector, dst operand.Mem) {
	bytes := build.XMM()
	if s == isa.AVX512 {
		build.VMOVDQU8_Z(ones.AsX(), mask, bytes)
		build.VMOVUPS(bytes, dst)
		return
	}
	build.VEXTRACTI128(operand.U8(1), mask, bytes)
	build.VPACKSSDW(bytes, mask.(vector).AsX(), bytes)
	build.VPACKSSWB(bytes, bytes, bytes)
	build.VPAND(ones.AsX(), bytes, bytes)
	build.VMOVQ(bytes, dst)
}

func adamW(s isa.ISA) {
	s.Func("adamW", "func(param, grad, mean, variance []float32, step *[8]float32)")
	param, grad, mean, variance := isa.Slice("param"), isa.Slice("grad"), isa.Slice("mean"), isa.Slice("variance")
	step, fields := isa.Pointer("step"), 0
	field := func() vector {
		fields++
		return s.Broadcast(step.Offset(4 * (fields - 1)))
	}
	beta1, rest1, beta2, rest2 := field(), field(), field(), field()
	epsilon, decay, stepSize, rootCorrection := field(), field(), field(), field()
	eachVector(s, isa.Len("param"), func(l lanes) {
		g := l.load(grad)
		m := apply(s, build.VMULPS, l.load(mean), beta1)
		build.VFMADD231PS(g, rest1, m)
		l.store(m, mean)
		v := apply(s, build.VMULPS, l.load(variance), beta2)
		build.VFMADD231PS(g, apply(s, build.VMULPS, g, rest2), v)
		l.store(v, variance)
		build.VSQRTPS(v, v)
		root := apply(s, build.VADDPS, apply(s, build.VDIVPS, v, rootCorrection), epsilon)
		change := apply(s, build.VDIVPS, apply(s, build.VMULPS, m, stepSize), root)
		l.store(apply(s, build.VSUBPS, apply(s, build.VMULPS, l.load(param), decay), change), param)
	})
	isa.Return()
}
