package quant

import (
	"encoding/binary"
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
)

func TestWidenEvery16BitPattern(t *testing.T) {
	for _, dtype := range roundings[1:] {
		src, want := []byte{0}, make([]float32, 1<<16)
		for code := range want {
			src = binary.LittleEndian.AppendUint16(src, uint16(code))
			want[code] = floatFormats[dtype].value(code)
		}
		eachLevel(t, func(t *testing.T, k Kernels) {
			got := make([]float32, len(want))
			k.Widen(got, src[1:], dtype)
			mustEqual(t, got, want, dtype)
		})
	}
}

func TestWidenF64(t *testing.T) {
	src, _ := binary.Append(nil, binary.LittleEndian, []float64{0.1, -2, 1e300})
	got := make([]float32, 3)
	Fast.Widen(got, src, tensor.F64)
	mustEqual(t, got, []float32{0.1, -2, inf})
}

// roundingCases holds every F32 exponent and leading mantissa, on and around the ties of both 16-bit types.
func roundingCases() []float32 {
	var values []float32
	for top := range uint32(1 << 16) {
		for _, low := range []uint32{0, 1, 0x1000, 0x1001, 0x2FFF, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF} {
			values = append(values, math.Float32frombits(top<<16|low))
		}
	}
	return values
}

func TestNarrowAndRoundGoToNearestEven(t *testing.T) {
	values := roundingCases()
	for _, dtype := range roundings {
		want, format := make([]float32, len(values)), floatFormats[dtype]
		for i, value := range values {
			want[i] = format.round(float64(value))
		}
		eachLevel(t, func(t *testing.T, k Kernels) {
			got := slices.Clone(values)
			k.Round(got, dtype)
			mustEqual(t, got, want, "Round", dtype)
			stored := make([]byte, 1+len(values)*dtype.Size())[1:]
			k.Narrow(stored, values, dtype)
			clear(got)
			k.Widen(got, stored, dtype)
			mustEqual(t, got, want, "Narrow", dtype)
		})
	}
}

func TestFirstBeyond(t *testing.T) {
	edges := []float32{nan, inf, math.MaxFloat32, 65504, 65520, math.Nextafter32(65520, 0), 0x1.FFp127,
		math.Nextafter32(0x1.FFp127, 0)}
	eachLevel(t, func(t *testing.T, k Kernels) {
		for _, dtype := range roundings {
			for _, edge := range edges {
				fits := floatFormats[dtype].round(float64(edge)) < inf
				for at := range 150 {
					values, want := make([]float32, 150), at
					values[at], values[149] = -edge, edge
					if fits {
						want = -1
					}
					if got := k.FirstBeyond(values, dtype); got != want {
						t.Fatalf("%v in %v: got index %d, want %d", edge, dtype, got, want)
					}
				}
			}
		}
	})
}

func TestCompare(t *testing.T) {
	eachLevel(t, func(t *testing.T, k Kernels) {
		// The squares at either end of this range do not fit an F32.
		for _, unit := range []float32{0x1p-149, 1, 0x1p120} {
			source, got := slices.Repeat([]float32{4 * unit}, 101), slices.Repeat([]float32{5 * unit}, 101)
			got[7] = unit
			total, u := k.Compare(source[:70], got[:70]), float64(unit)
			total.Add(k.Compare(source[70:], got[70:]))
			want := Error{SumSquares: 109 * u * u, SourceSumSquares: 1616 * u * u, Max: 3 * u}
			if total != want || total.Relative() != math.Sqrt(109.0/1616) {
				t.Errorf("got %+v, relative %v, want %+v", total, total.Relative(), want)
			}
		}
		zeros := make([]float32, 70)
		if relative := k.Compare(zeros, zeros).Relative(); relative != 0 {
			t.Errorf("zeros differ from zeros by %v", relative)
		}
		for at := range zeros {
			for _, bad := range []float32{nan, inf, -inf} {
				got := slices.Clone(zeros)
				got[at] = bad
				var e Error
				e.Add(k.Compare(zeros, got))
				if e.SumSquares <= math.MaxFloat64 || e.Max <= math.MaxFloat64 || e.Relative() <= math.MaxFloat64 {
					t.Fatalf("%v at %d is hidden in %+v", bad, at, e)
				}
			}
		}
	})
}
