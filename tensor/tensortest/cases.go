package tensortest

import (
	"math/rand/v2"
	"slices"

	"github.com/requant-project/requant/tensor"
)

type (
	// T shortens the tables of cases.
	T = tensor.Tensor
	// Op computes a case's result from its inputs.
	Op = func(in []*T) *T
)

// Case is one use of a differentiable op.
type Case struct {
	Name string
	// Shapes are those of the inputs, all of which get gradients.
	Shapes [][]int
	Op     Op
	// Twin, for a fused op, is the same function composed of simple ones.
	Twin Op
}

// Inputs draws the case's inputs, as row-major values.
func (c Case) Inputs(random *rand.Rand) [][]float64 {
	return tabulate(len(c.Shapes), func(input int) []float64 {
		return tabulate(count(c.Shapes[input]), func(int) float64 { return random.NormFloat64() })
	})
}

// Cases covers every op that has a backward rule, on shapes drawn from random.
func Cases(random *rand.Rand) []Case {
	return slices.Concat(
		elementwiseCases(random), shapeCases(random), indexCases(random), productCases(random),
		layerCases(random), attentionCases(random), expertCases(random), recurrentCases(random),
	)
}

func lengths(random *rand.Rand) (a, b, c int) {
	return 2 + random.IntN(3), 3 + random.IntN(4), 4 + random.IntN(5)
}

func unaryCase(name string, op func(x *T) *T, shape ...int) Case {
	return Case{Name: name, Shapes: [][]int{shape}, Op: func(in []*T) *T { return op(in[0]) }}
}

func binaryCase(name string, op func(x, y *T) *T, first, second []int) Case {
	return Case{Name: name, Shapes: [][]int{first, second}, Op: func(in []*T) *T { return op(in[0], in[1]) }}
}

func (c Case) withTwin(twin Op) Case {
	c.Twin = twin
	return c
}

// indices returns a maker of the same random indices on whichever device a tensor is.
func indices(random *rand.Rand, limit int, shape ...int) func(beside *T) *T {
	values := tabulate(count(shape), func(int) int32 { return int32(random.IntN(limit)) })
	return func(beside *T) *T { return tensor.FromSlice(beside.Device(), values, shape...) }
}

func positive(x *T) *T { return x.Abs().AddScalar(0.5) }

func elementwiseCases(random *rand.Rand) []Case {
	a, b, c := lengths(random)
	var cases []Case
	for _, u := range []struct {
		name string
		op   func(x *T) *T
	}{
		{"Neg", (*T).Neg}, {"Abs", (*T).Abs}, {"Sign", (*T).Sign}, {"Round", (*T).Round}, {"Exp", (*T).Exp},
		{"Tanh", (*T).Tanh}, {"Sigmoid", (*T).Sigmoid}, {"SiLU", (*T).SiLU}, {"GELU", (*T).GELU},
		{"Erf", (*T).Erf}, {"ReLU", (*T).ReLU}, {"Sin", (*T).Sin}, {"Cos", (*T).Cos}, {"Softplus", (*T).Softplus},
		{"Log", func(x *T) *T { return positive(x).Log() }},
		{"Sqrt", func(x *T) *T { return positive(x).Sqrt() }},
		{"Scalars", func(x *T) *T {
			return x.MulScalar(-1.5).AddScalar(0.5).DivScalar(3).SubScalar(0.25).Affine(2, 1)
		}},
		{"Clamp", func(x *T) *T { return x.Clamp(-0.5, 0.75) }},
		{"Fan-out", func(x *T) *T { return x.Mul(x).Add(x).Add(x.Sin()) }},
	} {
		cases = append(cases, unaryCase(u.name, func(x *T) *T { return u.op(x.Transpose(0, 1)) }, b, c))
	}
	for _, o := range []struct {
		name string
		op   func(x, y *T) *T
	}{
		{"Add", (*T).Add}, {"Sub", (*T).Sub}, {"Mul", (*T).Mul}, {"Minimum", (*T).Minimum}, {"Maximum", (*T).Maximum},
		{"Div", func(x, y *T) *T { return x.Div(positive(y)) }},
		{"Where", func(x, y *T) *T { return tensor.Where(x.GreaterEqual(y), x, y.Neg()) }},
	} {
		cases = append(cases,
			binaryCase(o.name, o.op, []int{b, c}, []int{b, c}),
			binaryCase(o.name+" broadcast", o.op, []int{a, 1, c}, []int{b, 1}))
	}
	for _, o := range []struct {
		name string
		op   func(x *T, axes ...int) *T
	}{{"Sum", (*T).Sum}, {"Mean", (*T).Mean}, {"Min", (*T).Min}, {"Max", (*T).Max}} {
		axis := random.IntN(3)
		cases = append(cases,
			unaryCase(o.name, func(x *T) *T { return o.op(x.AddScalar(1)) }, a, b),
			unaryCase(o.name+" of an axis", func(x *T) *T { return o.op(x, axis) }, a, b, c),
			unaryCase(o.name+" of axes apart", func(x *T) *T { return o.op(x, -1, 0) }, a, b, c))
	}
	return append(cases, binaryCase("Mul by a scalar", (*T).Mul, []int{a}, nil))
}

func shapeCases(random *rand.Rand) []Case {
	a, b, c := lengths(random)
	order, axis := random.Perm(3), random.IntN(3)
	return []Case{
		unaryCase("Reshape", func(x *T) *T { return x.Reshape(-1, a).Unsqueeze(1).Squeeze(-2) }, a, b, c),
		unaryCase("Reshape by a copy", func(x *T) *T { return x.Transpose(0, 2).Reshape(-1) }, a, b, c),
		unaryCase("Permute", func(x *T) *T { return x.Permute(order...) }, a, b, c),
		unaryCase("Permute beyond MaxRank", func(x *T) *T {
			return x.Permute(6, 5, 4, 3, 2, 1, 0).Exp()
		}, 2, 2, 2, 2, 2, 2, 2),
		unaryCase("Broadcast", func(x *T) *T { return x.Broadcast(a, b, 2, c) }, b, 1, c),
		unaryCase("Narrow", func(x *T) *T { return x.Narrow(1, 1, b-2) }, a, b, c),
		unaryCase("Slice", func(x *T) *T { return x.Slice(-1, 1, c, 2) }, a, b, c),
		unaryCase("Pad", func(x *T) *T { return x.Pad(axis, 2, 1) }, a, b, c),
		unaryCase("Copy", func(x *T) *T { return x.Copy().Transpose(0, 1).Contiguous() }, a, b),
		unaryCase("Cast", func(x *T) *T { return x.Cast(statisticType(x.DType())) }, a, b),
		unaryCase("Chunk", func(x *T) *T {
			chunks := x.Chunk(1, 3)
			slices.Reverse(chunks)
			return tensor.Cat(1, chunks...)
		}, a, c),
		binaryCase("Cat", func(x, y *T) *T { return tensor.Cat(-2, x, y, x) }, []int{a, b, c}, []int{a, 2, c}),
	}
}

func indexCases(random *rand.Rand) []Case {
	a, b, c := lengths(random)
	each, slice, tokens := indices(random, b, a, 7, c), indices(random, b, 7), indices(random, b, 3, 4)
	return []Case{
		unaryCase("Gather", func(x *T) *T { return x.Gather(1, each(x)) }, a, b, c),
		unaryCase("IndexSelect", func(x *T) *T { return x.IndexSelect(1, slice(x)) }, a, b, c),
		unaryCase("IndexSelect as an embedding", func(x *T) *T { return x.IndexSelect(0, tokens(x)) }, b, c),
		binaryCase("ScatterAdd", func(x, y *T) *T {
			return x.ScatterAdd(1, each(x), y)
		}, []int{a, b, c}, []int{a, 7, c}),
		binaryCase("IndexAdd", func(x, y *T) *T { return x.IndexAdd(1, slice(x), y) }, []int{a, b, c}, []int{a, 7, c}),
		unaryCase("TopK", func(x *T) *T {
			values, _ := x.TopK(3)
			return values
		}, a, b, c),
		unaryCase("ArgMin and ArgMax", func(x *T) *T {
			return x.Gather(0, tensor.Cat(0, x.ArgMin(0).Unsqueeze(0), x.ArgMax(0).Unsqueeze(0)))
		}, b, c),
	}
}

func productCases(random *rand.Rand) []Case {
	a, b, c := lengths(random)
	return []Case{
		binaryCase("MatMul", (*T).MatMul, []int{a, b}, []int{b, c}).withTwin(matMulTwin),
		binaryCase("MatMul batched", (*T).MatMul, []int{3, a, b}, []int{3, b, c}).withTwin(matMulTwin),
		binaryCase("MatMul broadcast", (*T).MatMul, []int{2, 1, a, b}, []int{3, b, c}).withTwin(matMulTwin),
		binaryCase("MatMul of a shared left", (*T).MatMul, []int{a, b}, []int{2, b, c}).withTwin(matMulTwin),
		binaryCase("MatMul of views", func(x, y *T) *T {
			return x.Transpose(1, 2).MatMul(y.Slice(2, 0, c, 2))
		}, []int{2, b, a}, []int{2, b, c}),
		binaryCase("Linear", (*T).Linear, []int{2, a, b}, []int{c, b}).withTwin(linearTwin),
		binaryCase("Linear of a vector", (*T).Linear, []int{b}, []int{c, b}).withTwin(linearTwin),
	}
}

// PackedCases covers the packed linears on one weight.
func PackedCases(w tensor.Packed) []Case {
	outputs, inputs := w.Shape()[0], w.Shape()[1]
	unpacked := func(x *T) *T { return tensor.FromSlice(x.Device(), decodeAll(w), outputs, inputs) }
	scale := func(x *T) *T {
		return tensor.FromSlice(x.Device(), tabulate(outputs, func(i int) float32 { return float32(i%5+1) / 4 }))
	}
	return []Case{
		packedExpertsCase(w),
		unaryCase("LinearPacked", func(x *T) *T { return x.LinearPacked(x.Device().BorrowPacked(w)) }, 2, 3, inputs).
			withTwin(func(in []*T) *T { return in[0].Linear(unpacked(in[0])) }),
		unaryCase("LinearPackedScaled", func(x *T) *T {
			return x.LinearPackedScaled(x.Device().BorrowPacked(w), scale(x))
		}, 2, inputs).
			withTwin(func(in []*T) *T {
				return in[0].Linear(unpacked(in[0]).Mul(scale(in[0]).Cast(tensor.F64).Unsqueeze(1)))
			}),
	}
}
