//go:build cuda

package cuda

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// The largest errors, as shares of the largest result, that the self-test accepts.
const (
	sumTolerance   = 2e-5 // of F32 sums; TF32 products are ten times further off
	flashTolerance = 2e-2 // where the softmax's weights and the result are rounded to 16 bits
)

// selfTest compares the kernels that validation depends on with plain Go.
func selfTest(b tensor.Backend) error {
	t := &selfCheck{Backend: b, random: rand.New(rand.NewPCG(1, 2))}
	for _, dtype := range []tensor.DType{tensor.F32, tensor.BF16, tensor.F16} {
		precision := tensor.Fast
		if dtype == tensor.F32 {
			precision = tensor.Exact
		}
		t.product(dtype, precision)
		t.attention(dtype, precision, 64)
		t.attention(dtype, precision, 128)
	}
	t.unpack("NF4 decoding", sampleNF4(t.random, tensor.BF16, true, 24, 96))
	t.unpack("FP8 decoding", sampleFP8(t.random, tensor.BF16, quant.E4M3, []int{24, 96}, []int{16, 32}))
	t.unpack("4-bit integer decoding", sampleInt4(t.random, tensor.BF16, 24, 96, 32))
	for _, memory := range t.held {
		b.Free(memory)
	}
	return t.err
}

// selfCheck runs checks up to the first that fails.
type selfCheck struct {
	tensor.Backend
	random *rand.Rand
	held   []tensor.Buffer
	err    error
}

func (t *selfCheck) hold(memory tensor.Buffer, err error) tensor.Buffer {
	if err == nil {
		t.held = append(t.held, memory)
	} else if t.err == nil {
		t.err = err
	}
	return memory
}

// input uploads random values that a dtype holds exactly.
func (t *selfCheck) input(dtype tensor.DType, shape ...int) ([]float32, tensor.View) {
	values := normalValues(t.random, elements(shape))
	quant.Portable.Round(values, dtype)
	host := make([]byte, len(values)*dtype.Size())
	quant.Portable.Narrow(host, values, dtype)
	return values, contiguous(t.hold(t.Borrow(host)), dtype, shape...)
}

func (t *selfCheck) output(dtype tensor.DType, shape ...int) tensor.View {
	return contiguous(t.hold(t.Alloc(elements(shape)*dtype.Size())), dtype, shape...)
}

// check runs kernels and compares their result with what is wanted. NaN fails.
func (t *selfCheck) check(name string, run func(), result tensor.View, want []float32, tolerance float64) {
	if t.err != nil {
		return
	}
	run()
	host, got := make([]byte, len(want)*result.DType.Size()), make([]float32, len(want))
	if t.err = t.Read(host, result); t.err != nil {
		return
	}
	quant.Portable.Widen(got, host, result.DType)
	limit := tolerance * float64(max(slices.Max(want), -slices.Min(want)))
	if worst := quant.Portable.Compare(want, got).Max; !(worst <= limit) {
		t.err = fmt.Errorf("%s is off by %.3g, where %.3g is allowed", name, worst, limit)
	}
}

func dot(a, b []float32) (sum float64) {
	for i := range a {
		sum += float64(a[i]) * float64(b[i])
	}
	return sum
}

// product multiplies as a linear layer does, by a transposed weight.
func (t *selfCheck) product(dtype tensor.DType, precision tensor.Precision) {
	const m, n, k = 48, 80, 128
	x, left := t.input(dtype, 1, m, k)
	w, right := t.input(dtype, 1, n, k)
	wide, result := t.output(tensor.F32, 1, m, k), t.output(tensor.F32, 1, m, n)
	want := make([]float32, m*n)
	for i := range want {
		want[i] = float32(dot(x[i/n*k:][:k], w[i%n*k:]))
	}
	t.check(fmt.Sprintf("the %v matrix product", dtype), func() {
		t.Copy(wide, left)
		t.MatMul(result, wide, transposed(right), precision)
	}, result, want, sumTolerance)
}

// attention spans two tiles of tokens, with two query heads on one key head.
func (t *selfCheck) attention(dtype tensor.DType, precision tensor.Precision, d int) {
	const tokens, heads = attentionTile + 9, 2
	q, qView := t.input(dtype, 1, tokens, heads, d)
	k, kView := t.input(dtype, 1, tokens, 1, d)
	v, vView := t.input(dtype, 1, tokens, 1, d)
	views := tensor.AttentionViews{Q: qView, K: kView, V: vView, Out: t.output(dtype, 1, tokens, heads, d)}
	spec := tensor.AttentionSpec{Scale: 1 / math.Sqrt(float64(d)), Precision: precision}

	var want []float32
	for row := range tokens * heads {
		sums, total := make([]float64, d), 0.0
		for key := range row/heads + 1 {
			weight := math.Exp(spec.Scale * dot(q[row*d:][:d], k[key*d:]))
			total += weight
			for i := range sums {
				sums[i] += weight * float64(v[key*d+i])
			}
		}
		for _, sum := range sums {
			want = append(want, float32(sum/total))
		}
	}
	tolerance := sumTolerance
	if precision == tensor.Fast {
		tolerance = flashTolerance
	}
	name := fmt.Sprintf("%v attention on heads of %d", dtype, d)
	t.check(name, func() { t.Attention(views, spec) }, views.Out, want, tolerance)
}

func (t *selfCheck) unpack(name string, w tensor.Packed) {
	want := make([]float32, elements(w.Shape()))
	w.Decode(want, 0)
	packed, result := t.hold(t.BorrowPacked(w)), t.output(tensor.F32, len(want))
	t.check(name, func() { t.Unpack(result, packed, 0) }, result, want, 0)
}

func normalValues(random *rand.Rand, count int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}

func sampleNF4(random *rand.Rand, rounding tensor.DType, nested bool, shape ...int) *quant.NF4 {
	count := elements(shape)
	absmax := make([]float32, ceilDiv(count, quant.NF4BlockSize))
	w := &quant.NF4{
		Dims: shape, Rounding: rounding, BlockSize: quant.NF4BlockSize,
		Codes: make([]byte, ceilDiv(count, 2)), Codebook: quant.NF4Codebook(), Absmax: floatBytes(absmax),
	}
	quant.Portable.EncodeNF4(w.Codes, absmax, normalValues(random, count))
	if nested {
		w.Absmax, w.Nested = quant.DoubleQuantize(absmax)
	}
	return w
}

// sampleFP8 has a scale for each block, and only codes that are finite in both formats.
func sampleFP8(random *rand.Rand, rounding tensor.DType, format quant.FP8Format, shape, block []int) *quant.FP8 {
	scaleShape := make([]int, len(shape))
	for axis := range shape {
		scaleShape[axis] = ceilDiv(shape[axis], block[axis])
	}
	grid, err := quant.NewScaleGrid(shape, scaleShape, normalValues(random, elements(scaleShape)), block)
	if err != nil {
		panic(err) // the grid is made to fit
	}
	codes := make([]byte, elements(shape))
	for i := range codes {
		codes[i] = byte(random.IntN(0x50) | random.IntN(2)<<7)
	}
	return &quant.FP8{Format: format, Codes: codes, Grid: grid, Dims: shape, Rounding: rounding}
}

func sampleInt4(random *rand.Rand, rounding tensor.DType, rows, columns, groupSize int) *quant.Int4 {
	groups := rows * ceilDiv(columns, groupSize)
	nibbles := make([]byte, rows*columns+groups)
	for i := range nibbles {
		nibbles[i] = byte(random.IntN(16))
	}
	return &quant.Int4{
		Dims: []int{rows, columns}, Rounding: rounding, GroupSize: groupSize,
		Codes: quant.PackInt4(nibbles[groups:], rows, columns).Data, Scales: normalValues(random, groups),
		Zeros: nibbles[:groups],
	}
}
