package tensortest

import (
	"bytes"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// placement is one way to lay out an elementwise kernel's views.
type placement struct {
	shape     []int
	dst, a, b arrangement
}

var placements = []placement{
	{nil, dense, dense, dense},
	{[]int{1031}, dense, dense, dense},
	{[]int{67}, shifted, dense, shifted},
	{[]int{5, 37}, dense, transposed, sameRows},
	{[]int{7, 19}, padded, padded, flatRows},
	{[]int{3, 4, 17}, transposed, flatRows, stepped},
	{[]int{2, 3, 1, 2, 3, 5}, stepped, transposed, padded},
}

var nan, inf = math.NaN(), math.Inf(1)

func testMemory(r *rig, dtype tensor.DType) {
	source := layOut(dtype, dense, r.anyOf(dtype), []int{3, 23})
	content := source.image[source.places[0]:][:len(source.values)*dtype.Size()]

	written, scratch := r.output(dtype, shifted, 3, 23), slices.Clone(content)
	r.backend.Write(written.View, scratch)
	clear(scratch)
	r.expectExactly("Write", written, source.at)
	succeed(r, r.backend.Read(scratch, written.View))
	if !bytes.Equal(scratch, content) {
		r.Error("Read at an offset differs from what was written")
	}

	fetched := r.output(dtype, dense, 3, 23)
	r.backend.CopyFromPeer(fetched.View, written.View)
	r.expectExactly("CopyFromPeer", fetched, source.at)

	unaligned := append([]byte{0}, source.image...)[1:]
	var err error
	source.Buffer, err = r.backend.Borrow(unaligned)
	succeed(r, err)
	r.expectExactly("Read of a borrowed buffer", source, source.at)
	copied := r.output(dtype, dense, 3, 23)
	r.backend.Copy(copied.View, source.View)
	r.backend.Free(source.Buffer)
	clear(unaligned)
	succeed(r, r.backend.Sync())
	r.expectExactly("Copy from a borrowed buffer that is then freed", copied, source.at)
}

func testFill(r *rig, dtype tensor.DType) {
	values := []float64{0, 1}
	if dtype.IsFloat() {
		values = append(values, -0.3, -inf)
	} else if dtype == tensor.I32 {
		values = append(values, -(1<<24 + 1))
	}
	for _, p := range placements {
		for _, value := range values {
			dst := r.output(dtype, p.dst, p.shape...)
			r.backend.Fill(dst.View, value)
			r.expectExactly(fmt.Sprint("Fill ", value, p), dst, cycle(value))
		}
	}
}

func testCopy(r *rig, from tensor.DType) {
	// F32 values, so that a cast from F64 rounds alike whether or not it goes by way of F32.
	spread := func(int) float64 { return float64(float32(10 * r.random.NormFloat64())) }
	if !from.IsFloat() {
		spread = r.anyOf(from)
	}
	ties := []float64{1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 0x1p-25, 0x3p-25}
	edges := cycle(append(ties, 65519, 65520, -1e30, 0x1p-20, inf, -inf, nan)...)
	for _, to := range allTypes {
		if !r.backend.Supports(to) {
			continue
		}
		check := func(p placement, next source) {
			dst, src := r.output(to, p.dst, p.shape...), r.input(from, p.a, next, p.shape...)
			r.backend.Copy(dst.View, src.View)
			r.expectExactly(fmt.Sprint("Copy to ", to, p), dst, src.at)
		}
		for _, p := range placements {
			check(p, spread)
		}
		if from.IsFloat() && to.IsFloat() {
			check(placements[2], edges)
		} else if from == tensor.I32 && to == tensor.I32 {
			check(placements[2], cycle(math.MaxInt32, math.MinInt32, 1<<24+1))
		}
	}
}

var unaryOps = []struct {
	name     string
	op       tensor.UnaryOp
	plain    func(float64) float64
	positive bool
	// edges are inputs whose results every dtype holds exactly.
	edges []float64
}{
	{"Neg", tensor.OpNeg, func(x float64) float64 { return -x }, false, []float64{nan, inf}},
	{"Abs", tensor.OpAbs, math.Abs, false, []float64{nan, -inf}},
	{"Sign", tensor.OpSign, func(x float64) float64 { return truth(x > 0) - truth(x < 0) }, false, []float64{0, -inf}},
	{"Exp", tensor.OpExp, math.Exp, false, []float64{nan, -inf, inf, 0, -1000, 1000}},
	{"Log", tensor.OpLog, math.Log, true, []float64{nan, 0, -1, 1, inf}},
	{"Sqrt", tensor.OpSqrt, math.Sqrt, true, []float64{nan, 0, -1, 4, inf}},
	{"Tanh", tensor.OpTanh, math.Tanh, false, []float64{nan, 0, 1000, -1000}},
	{"Sigmoid", tensor.OpSigmoid, sigmoid, false, []float64{nan, 0, 1000, -1000}},
	{"SiLU", tensor.OpSiLU, func(x float64) float64 { return x * sigmoid(x) }, false, []float64{nan, 0, 1000, -1000}},
	{"GELU", tensor.OpGELU, func(x float64) float64 {
		return x * math.Erfc(-x/math.Sqrt2) / 2
	}, false, []float64{nan, 0, 1000, -1000}},
	{"ReLU", tensor.OpReLU, func(x float64) float64 { return max(x, 0) }, false, []float64{nan, 0, -inf, inf}},
	{"Sin", tensor.OpSin, math.Sin, false, []float64{nan, 0}},
	{"Cos", tensor.OpCos, math.Cos, false, []float64{nan, 0}},
	{"Erf", tensor.OpErf, math.Erf, false, []float64{nan, 0, 1000, -1000}},
	{"Softplus", tensor.OpSoftplus, func(x float64) float64 {
		return math.Log1p(math.Exp(x))
	}, false, []float64{nan, -inf, -1000, 100, inf}},
	{"Round", tensor.OpRound, math.RoundToEven, false, []float64{nan, 0.5, 1.5, 2.5, -2.5, inf}},
}

func testUnary(r *rig, dtype tensor.DType) {
	for _, u := range unaryOps {
		next := func(int) float64 { return 6*r.random.Float64() - 2 }
		if u.positive {
			next = func(i int) float64 { return math.Exp(r.normal(i)) }
		}
		for _, p := range placements {
			dst, src := r.output(dtype, p.dst, p.shape...), r.input(dtype, p.a, next, p.shape...)
			r.backend.Unary(u.op, dst.View, src.View)
			r.expect(fmt.Sprint(u.name, p), dst, func(i int) float64 { return u.plain(src.at(i)) })
		}
		x := r.input(dtype, padded, cycle(u.edges...), 2, 21)
		r.backend.Unary(u.op, x.View, x.View)
		r.expectExactly(fmt.Sprint(u.name, " in place on ", u.edges), x, func(i int) float64 {
			return u.plain(x.at(i))
		})
	}
}

func testAffine(r *rig, dtype tensor.DType) {
	for _, p := range placements {
		dst, src := r.input(dtype, p.dst, r.normal, p.shape...), r.input(dtype, p.a, r.normal, p.shape...)
		r.backend.Affine(dst.View, dst.View, 0.3, 0)
		r.expect(fmt.Sprint("in place ", p), dst, func(i int) float64 { return dst.at(i) * 0.3 })
		r.backend.Affine(dst.View, src.View, -1.7, 9.1)
		r.expect(fmt.Sprint(p), dst, func(i int) float64 { return src.at(i)*-1.7 + 9.1 })
	}
}

var binaryOps = []struct {
	name  string
	op    tensor.BinaryOp
	plain func(a, b float64) float64
}{
	{"Add", tensor.OpAdd, func(a, b float64) float64 { return a + b }},
	{"Sub", tensor.OpSub, func(a, b float64) float64 { return a - b }},
	{"Mul", tensor.OpMul, func(a, b float64) float64 { return a * b }},
	{"Div", tensor.OpDiv, func(a, b float64) float64 { return a / b }},
	{"Min", tensor.OpMin, func(a, b float64) float64 { return min(a, b) }},
	{"Max", tensor.OpMax, func(a, b float64) float64 { return max(a, b) }},
	{"SiLUSlope", tensor.OpSiLUSlope, func(a, b float64) float64 {
		return a * (1 + (1+b)*math.Exp(-b)) / math.Pow(1+math.Exp(-b), 2)
	}},
	{"GeGLU", tensor.OpGeGLU, func(a, b float64) float64 { return a * (b / 2 * (1 + geluTanh(b))) }},
	{"GeGLUSlope", tensor.OpGeGLUSlope, func(a, b float64) float64 {
		tanh := geluTanh(b)
		return a * (1 + tanh + b*(1-tanh*tanh)*math.Sqrt(2/math.Pi)*(1+3*0.044715*b*b)) / 2
	}},
	{"Equal", tensor.OpEqual, func(a, b float64) float64 { return truth(a == b) }},
	{"Less", tensor.OpLess, func(a, b float64) float64 { return truth(a < b) }},
	{"LessEqual", tensor.OpLessEqual, func(a, b float64) float64 { return truth(a <= b) }},
}

func geluTanh(x float64) float64 { return math.Tanh(math.Sqrt(2/math.Pi) * (x + 0.044715*x*x*x)) }

func testBinary(r *rig, dtype tensor.DType) {
	// The cycles have coprime lengths, so every pair of their values meets.
	leftEdges, rightEdges := cycle(nan, inf, 0, 1, -2), cycle(nan, -inf, 0, 1)
	if dtype == tensor.I32 {
		leftEdges, rightEdges = cycle(1<<24+1, -(1<<24+1), 3), cycle(1, 3)
	}
	for _, o := range binaryOps {
		isActivation := o.op >= tensor.OpSiLUSlope && o.op <= tensor.OpGeGLUSlope
		if dtype == tensor.I32 && (o.op == tensor.OpDiv || isActivation) {
			continue
		}
		result := dtype
		if o.op >= tensor.OpEqual {
			result = tensor.Bool
		}
		run := func(dst, a, b array) source {
			r.backend.Binary(o.op, dst.View, a.View, b.View)
			return func(i int) float64 { return o.plain(a.at(i), b.at(i)) }
		}
		operand := func(how arrangement, shape ...int) array { return r.input(dtype, how, r.anyOf(dtype), shape...) }
		for _, p := range placements {
			dst := r.output(result, p.dst, p.shape...)
			r.expect(fmt.Sprint(o.name, p), dst, run(dst, operand(p.a, p.shape...), operand(p.b, p.shape...)))
		}
		dst := r.output(result, dense, 41)
		edges := rightEdges
		if o.op == tensor.OpGeGLU {
			edges = cycle(nan, -inf, 0, -200) // where GELU is exact
		} else if isActivation {
			edges = cycle(nan, -inf, 0, 200) // where the slope is exact
		}
		left, right := r.input(dtype, dense, leftEdges, 41), r.input(dtype, dense, edges, 41)
		r.expectExactly(o.name+" of edge values", dst, run(dst, left, right))
		if result == dtype {
			a, b := operand(padded, 3, 21), operand(dense, 3, 21)
			r.expect(o.name+" over a", a, run(a, a, operand(flatRows, 3, 21)))
			r.expect(o.name+" over b", b, run(b, operand(dense, 3, 21), b))
		}
	}
}

func testWhere(r *rig, dtype tensor.DType) {
	for _, p := range placements {
		dst, condition := r.output(dtype, p.dst, p.shape...), r.input(tensor.Bool, p.a, r.below(2), p.shape...)
		a, b := r.input(dtype, p.b, r.anyOf(dtype), p.shape...), r.input(dtype, p.a, r.anyOf(dtype), p.shape...)
		r.backend.Where(dst.View, condition.View, a.View, b.View)
		r.expectExactly(fmt.Sprint(p), dst, func(i int) float64 {
			if condition.at(i) != 0 {
				return a.at(i)
			}
			return b.at(i)
		})
	}
}

func testAdamW(r *rig, dtype tensor.DType) {
	step := tensor.AdamWStep{Beta1: 0.8, Beta2: 0.95, Epsilon: 0.01, Decay: 0.9, StepSize: 0.3, RootCorrection: 0.6}
	for _, length := range []int{1, 67, 4100} {
		param, grad := r.input(dtype, dense, r.normal, length), r.input(dtype, shifted, r.normal, length)
		mean := r.input(statisticType(dtype), dense, r.normal, length)
		variance := r.input(statisticType(dtype), dense, r.below(3), length)
		r.backend.AdamW(param.View, grad.View, mean.View, variance.View, step)
		newMean := func(i int) float64 { return step.Beta1*mean.at(i) + (1-step.Beta1)*grad.at(i) }
		newVariance := func(i int) float64 { return step.Beta2*variance.at(i) + (1-step.Beta2)*grad.at(i)*grad.at(i) }
		r.expect("mean", mean, newMean)
		r.expect("variance", variance, newVariance)
		r.expect("parameter", param, func(i int) float64 {
			root := math.Sqrt(newVariance(i))/step.RootCorrection + step.Epsilon
			return param.at(i)*step.Decay - step.StepSize*newMean(i)/root
		})
		r.expectExactly("gradient", grad, grad.at)
	}
}
