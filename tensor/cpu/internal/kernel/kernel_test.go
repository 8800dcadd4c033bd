package kernel

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

var (
	inf      = float32(math.Inf(1))
	nan      = float32(math.NaN())
	specials = []float32{0, nan, inf, -inf, 0.5, -2.5, 1e-40, 88.7, 88.8, -87.4, -103, -200, 3e38, -3e38}
)

func eachVectorSet(t *testing.T, test func(t *testing.T, set *Set[float32])) {
	for _, level := range simd.Levels()[1:] {
		t.Run(level.String(), func(t *testing.T) { test(t, For(level)) })
	}
}

func normal(random *rand.Rand, n int, deviation float64) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(random.NormFloat64() * deviation)
	}
	return values
}

func agree(got, want float32, tolerance float64) bool {
	g, w := float64(got), float64(want)
	if math.IsNaN(w) || math.IsInf(w, 0) {
		return g == w || math.IsNaN(g) && math.IsNaN(w)
	}
	return math.Abs(g-w) <= tolerance*max(1, math.Abs(w))
}

// twinCase runs a kernel on operands of length n, and leaves its results in out.
type twinCase struct {
	tolerance float64
	run       func(set *Set[float32], out, a, b []float32)
}

func twinCases() map[string]twinCase {
	type set = *Set[float32]
	step := &AdamWStep[float32]{0.9, 0.1, 0.99, 0.01, 1e-8, 0.999, 0.01, 0.3}
	cases := map[string]twinCase{
		"fill":           {0, func(k set, out, a, _ []float32) { k.Fill(out, a[0]) }},
		"affine":         {1e-7, func(k set, out, a, _ []float32) { k.Affine(out, a, 0.3, -2) }},
		"sum":            {1e-5, func(k set, out, a, _ []float32) { out[0] = k.Sum(a) }},
		"sum of squares": {1e-6, func(k set, out, a, _ []float32) { out[0] = k.SumSquares(a) }},
		"min":            {0, func(k set, out, a, _ []float32) { out[0] = k.Min(a) }},
		"max":            {0, func(k set, out, a, _ []float32) { out[0] = k.Max(a) }},
		"find":           {0, func(k set, out, a, _ []float32) { out[0] = float32(k.Find(a, a[len(a)*2/3])) }},
		"scaled product": {0, func(k set, out, a, b []float32) { k.ScaledProduct(out, a, b, 0.7) }},
		"swiglu":         {1e-6, func(k set, out, a, b []float32) { k.SwiGLU(out, a, b) }},
		"exp sum":        {1e-6, func(k set, out, a, _ []float32) { out[0] = k.ExpSum(out, a, 1.5) }},
		"rotate":         {1e-5, func(k set, out, a, b []float32) { k.Rotate(b[:len(b)/2], b[len(b)/2:], out, a) }},
		"where": {0, func(k set, out, a, b []float32) {
			cond := make([]byte, len(a))
			for i := range cond {
				cond[i] = Truth(b[i] > 0)
			}
			k.Where(out, cond, a, b)
		}},
		"adamw": {1e-5, func(k set, out, a, b []float32) {
			mean, variance := slices.Clone(b), slices.Repeat([]float32{2}, len(a))
			k.AdamW(out, a, mean, variance, step)
			k.AdamW(out, b, mean, variance, step)
		}},
	}
	for op := range tensor.OpRound + 1 {
		cases[fmt.Sprint("unary ", op)] = twinCase{3e-7, func(k set, out, a, _ []float32) { k.Unary[op](out, a) }}
	}
	for op := range tensor.OpMax + 1 {
		cases[fmt.Sprint("binary ", op)] = twinCase{0, func(k set, out, a, b []float32) { k.Binary[op](out, a, b) }}
	}
	for op := tensor.OpEqual; op <= tensor.OpLessEqual; op++ {
		cases[fmt.Sprint("compare ", op)] = twinCase{0, func(k set, out, a, b []float32) {
			truths := make([]byte, len(a))
			k.Compare[op](truths, a, b)
			for i, truth := range truths {
				out[i] = float32(truth)
			}
		}}
	}
	return cases
}

func TestKernelsMatchPortableTwins(t *testing.T) {
	const guard = 16 // elements past the end, which must stay as they are
	portable := Portable[float32]()
	eachVectorSet(t, func(t *testing.T, set *Set[float32]) {
		for name, c := range twinCases() {
			random := rand.New(rand.NewPCG(1, 2))
			for trial := range 300 {
				n := 1 + trial%70
				a, b := normal(random, n+guard, 3)[:n], normal(random, n+guard, 3)[:n]
				b[n/2] = a[n/2]
				if trial >= 70 {
					[][]float32{a, b}[trial%2][random.IntN(n)] = []float32{0, nan, inf, -inf}[random.IntN(4)]
				}
				got := normal(random, n+guard, 1)
				want := slices.Clone(got)
				c.run(set, got[:n], a, b)
				c.run(portable, want[:n], a, b)
				for i := range got {
					if !agree(got[i], want[i], c.tolerance) {
						t.Fatalf("%s, length %d: element %d is %g, want %g", name, n, i, got[i], want[i])
					}
				}
			}
		}
	})
}

func TestExpIsWithinOneUlp(t *testing.T) {
	src := slices.Clone(specials)
	for x := -106.0; x < 90; x += 0.000731 {
		src = append(src, float32(x))
	}
	eachVectorSet(t, func(t *testing.T, set *Set[float32]) {
		got := make([]float32, len(src))
		set.Unary[tensor.OpExp](got, src)
		for i, x := range src {
			want := float32(math.Exp(float64(x)))
			ulps := int(math.Float32bits(got[i])) - int(math.Float32bits(want))
			if !agree(got[i], want, math.Inf(1)) || !math.IsNaN(float64(x)) && (ulps < -1 || ulps > 1) || x == -inf &&
				got[i] != 0 {
				t.Fatalf("exp(%g) = %g, want %g", x, got[i], want)
			}
		}
	})
}

func TestDivergenceHandlesImpossibleEvents(t *testing.T) {
	half := float32(math.Ln2)
	for _, level := range simd.Levels() {
		for _, c := range []struct {
			p, q             []float32
			lseP, lseQ, want float32
		}{
			{[]float32{0, -inf}, []float32{0, 0}, 0, half, half},
			{[]float32{0, -inf}, []float32{0, -inf}, 0, 0, 0},
			{[]float32{0, 0}, []float32{0, -inf}, half, 0, inf},
			{[]float32{0, -inf}, []float32{0, nan}, 0, nan, nan},
			{[]float32{0, nan}, []float32{0, 0}, nan, half, nan},
		} {
			if got := For(level).Divergence(c.p, c.q, c.lseP, c.lseQ); !agree(got, c.want, 1e-6) {
				t.Errorf("%s: KL(%v || %v) = %g, want %g", level, c.p, c.q, got, c.want)
			}
		}
	}
}

func TestTransposeMatchesPortableTwin(t *testing.T) {
	eachVectorSet(t, func(t *testing.T, set *Set[float32]) {
		random := rand.New(rand.NewPCG(3, 4))
		for range 200 {
			rows, columns := 1+random.IntN(50), 1+random.IntN(50)
			src, got := normal(random, rows*(columns+3), 1), normal(random, columns*(rows+5), 1)
			want := slices.Clone(got)
			set.Transpose(got, rows+5, src, columns+3, rows, columns)
			transpose(want, rows+5, src, columns+3, rows, columns)
			if !slices.Equal(got, want) {
				t.Fatalf("%d x %d differs", rows, columns)
			}
		}
	})
}

// Small integers make every sum exact, whatever its order, in F32 and BF16 alike.
func TestMultipliersAreExactOnIntegers(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	words := func(depth, n int) (packed []float32, values [][2]float32) {
		for range n {
			low, high := float32(random.IntN(17)-8), float32(random.IntN(17)-8)
			bits := math.Float32bits(high) | math.Float32bits(low)>>16
			if depth == 1 {
				low, bits = 0, math.Float32bits(high)
			}
			packed, values = append(packed, math.Float32frombits(bits)), append(values, [2]float32{low, high})
		}
		return packed, values
	}
	for _, level := range simd.Levels() {
		set := For(level)
		for _, by := range slices.DeleteFunc([]*Multiplier[float32]{set.Plain, set.Paired},
			func(m *Multiplier[float32]) bool { return m == nil }) {
			for trial := range 60 {
				rows, steps, stride := 1+trial%TileRows, 1+random.IntN(40), by.Width+3
				a, left := words(by.Depth, rows*(steps+2))
				b, right := words(by.Depth, steps*by.Width)
				got, _ := words(1, TileRows*stride)
				want, accumulate := slices.Clone(got), trial/TileRows%2 == 0
				for cell := range rows * by.Width {
					i, j := cell/by.Width, cell%by.Width
					want[i*stride+j] *= float32(Truth(accumulate))
					for step := range steps {
						x, y := left[i*(steps+2)+step], right[step*by.Width+j]
						want[i*stride+j] += x[0]*y[0] + x[1]*y[1]
					}
				}
				by.Multiply(&Tile[float32]{C: got, A: a, B: b, CStride: stride, AStride: steps + 2, Rows: rows, Steps: steps,
					Accumulate: accumulate})
				if !slices.Equal(got, want) {
					t.Fatalf("%s, depth %d: %d rows of %d steps differ", level, by.Depth, rows, steps)
				}
			}
		}
	}
}

func TestPairRoundsAsThePortableCastDoes(t *testing.T) {
	set := For(simd.Best)
	if set.Pair == nil {
		t.Skip("this CPU has no BF16 instructions")
	}
	random := rand.New(rand.NewPCG(7, 8))
	for n := 1; n < 100; n++ {
		values, got := normal(random, n+1, 100)[:n], normal(random, 70, 1)
		values[n/2] = []float32{1 + 0x1p-8, 1 + 0x3p-8, inf, nan, math.MaxFloat32}[n%5]
		want, _ := binary.Append(nil, binary.LittleEndian, got)
		clear(want[:(n+1)/2*4])
		simd.Portable.NarrowBF16(want, values)
		set.Pair(got, values)
		if stored, _ := binary.Append(nil, binary.LittleEndian, got); !slices.Equal(stored, want) {
			t.Fatalf("length %d: got %x, want %x", n, stored, want)
		}
	}
}

func TestExpWordsAreAsAccurateAsBF16(t *testing.T) {
	by := For(simd.Best).Paired
	if by == nil {
		t.Skip("this CPU has no BF16 instructions")
	}
	values := append(normal(rand.New(rand.NewPCG(9, 10)), 20*ExpRun-3, 10), -inf, -3e38, 2)
	words, wantSum := make([]float32, len(values)/2), 0.0
	gotSum := by.ExpWords(words, values, 2)
	for i, value := range values {
		got, want := math.Float32frombits(math.Float32bits(words[i/2])>>(i%2*16)<<16), math.Exp(float64(value)-2)
		if wantSum += want; !(math.Abs(float64(got)-want) <= (0x1p-8+1e-4)*want) {
			t.Errorf("exp(%g - 2) = %g, want %g", value, got, want)
		}
	}
	if !agree(gotSum, float32(wantSum), 1e-4) {
		t.Errorf("the sum is %g, want %g", gotSum, wantSum)
	}
	if values[5] = nan; !math.IsNaN(float64(by.ExpWords(words, values, 2))) {
		t.Error("the sum hides a NaN")
	}
}
