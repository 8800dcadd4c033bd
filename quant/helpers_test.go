package quant

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

var (
	roundings = []tensor.DType{tensor.F32, tensor.BF16, tensor.F16}
	nan, inf  = float32(math.NaN()), float32(math.Inf(1))
)

func eachLevel(t *testing.T, test func(t *testing.T, k Kernels)) {
	for _, level := range simd.Levels() {
		t.Run(level.String(), func(t *testing.T) { test(t, Kernels{level}) })
	}
}

func seeded(seed int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), 0)) }

func pick[T any](r *rand.Rand, options ...T) T { return options[r.IntN(len(options))] }

func normals(r *rand.Rand, count int, deviation float64) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(r.NormFloat64() * deviation)
	}
	return values
}

func randomBytes(r *rand.Rand, count int) []byte {
	data := make([]byte, count)
	for i := range data {
		data[i] = byte(r.Uint32())
	}
	return data
}

// randomRun returns the bounds of a run among count elements.
func randomRun(r *rand.Rand, count int) (first, end int) {
	a, b := r.IntN(count+1), r.IntN(count+1)
	return min(a, b), max(a, b)
}

// mustEqual compares bits, except that all NaNs are alike.
func mustEqual(t *testing.T, got, want []float32, what ...any) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("%v: got %d values, want %d", what, len(got), len(want))
	}
	for i, g := range got {
		if w := want[i]; math.Float32bits(g) != math.Float32bits(w) && (g == g || w == w) {
			t.Fatalf("%v: element %d is %v (%08x), want %v (%08x)", what, i, g, math.Float32bits(g), w, math.Float32bits(w))
		}
	}
}

// floatFormat defines a binary format in F64 arithmetic, with none of the product's bit tricks.
type floatFormat struct{ exponentBits, mantissaBits int }

var floatFormats = map[tensor.DType]floatFormat{tensor.F32: {8, 23}, tensor.BF16: {8, 7}, tensor.F16: {5, 10}}

func (f floatFormat) bias() int { return 1<<(f.exponentBits-1) - 1 }

// finiteValue reads a code as if no exponent were special.
func (f floatFormat) finiteValue(code int) float64 {
	exponent := code >> f.mantissaBits % (1 << f.exponentBits)
	fraction := float64(code%(1<<f.mantissaBits)) / float64(int(1)<<f.mantissaBits)
	sign := float64(1 - 2*(code>>(f.exponentBits+f.mantissaBits)))
	if exponent == 0 {
		return sign * math.Ldexp(fraction, 1-f.bias())
	}
	return sign * math.Ldexp(1+fraction, exponent-f.bias())
}

func (f floatFormat) value(code int) float32 {
	value := f.finiteValue(code)
	if math.Abs(value) > math.Ldexp(1, f.bias()+1) {
		return nan
	}
	return f.round(value)
}

func (f floatFormat) round(x float64) float32 {
	_, exponent := math.Frexp(x)
	step := math.Ldexp(1, max(exponent-1, 1-f.bias())-f.mantissaBits)
	x = math.RoundToEven(x/step) * step
	if math.Abs(x) >= math.Ldexp(1, f.bias()+1) {
		x *= math.Inf(1)
	}
	return float32(x)
}

// roundedProduct is an F32 multiplication followed by a cast.
func roundedProduct(a, b float32, dtype tensor.DType) float32 {
	return floatFormats[dtype].round(float64(floatFormats[tensor.F32].round(float64(a) * float64(b))))
}

func encodeWeight(k Kernels, values []float32, rounding tensor.DType, nested bool) *NF4 {
	w := &NF4{Dims: []int{len(values)}, Rounding: rounding, BlockSize: NF4BlockSize, Codebook: NF4Codebook()}
	w.Codes = make([]byte, (len(values)+1)/2)
	absmax := make([]float32, ceilDiv(len(values), NF4BlockSize))
	k.EncodeNF4(w.Codes, absmax, values)
	w.Absmax = bytesOf(absmax)
	if nested {
		w.Absmax, w.Nested = DoubleQuantize(absmax)
	}
	return w
}

func decodeWeight(k Kernels, w *NF4) []float32 {
	decoded := make([]float32, w.elements())
	w.DecodeWith(k, decoded, 0)
	return decoded
}
