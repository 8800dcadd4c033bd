package simd

import (
	"math"

	"github.com/x448/float16"
)

// widestVector is the lane count that every level's divides.
const widestVector = 16

// eachRun covers count elements that share one scale to each run. vectors takes the leading
// whole vectors of a span and returns their length; the span holds several runs only if no
// vector would straddle two. scalars takes what that leaves of one run.
func eachRun(count, run int, vectors func(from, to, scale int) int, scalars func(from, to, scale int)) {
	done := 0
	if run%widestVector == 0 {
		done = vectors(0, count, 0)
	}
	for scale := done / run; done < count; scale++ {
		end := min((scale+1)*run, count)
		scalars(done+vectors(done, end, scale), end, scale)
		done = end
	}
}

// ScaleRuns multiplies values[i] by scales[i/run].
func (l Level) ScaleRuns(values, scales []float32, run int) {
	scales = scales[:blockCount(len(values), run)]
	if run == 1 {
		for i := l.scaleEach(values, scales); i < len(values); i++ {
			values[i] *= scales[i]
		}
		return
	}
	eachRun(len(values), run,
		func(from, to, scale int) int { return l.scaleRuns(values[from:to], scales[scale:], run) },
		func(from, to, scale int) {
			for i := from; i < to; i++ {
				values[i] *= scales[scale]
			}
		})
}

// FP8 names an 8-bit float format.
type FP8 int

// The formats. The generator relies on their order.
const (
	E4M3 FP8 = iota
	E5M2
)

var fp8Values = func() (values [2][256]float32) {
	for code := range 256 {
		values[E4M3][code] = e4m3Value(code)
		values[E5M2][code] = float16.Frombits(uint16(code) << 8).Float32()
	}
	return values
}()

func e4m3Value(code int) float32 {
	if code&0x7F == 0x7F {
		return float32(math.NaN())
	}
	exponent, mantissa := code>>3&15, code&7
	if exponent > 0 {
		mantissa += 8
	}
	value := math.Ldexp(float64(mantissa), max(exponent, 1)-10)
	if code&0x80 != 0 {
		value = -value
	}
	return float32(value)
}

// DecodeFP8 sets dst[i] to the F32 product of codes[i] and scales[i/run], and rounds it.
func (l Level) DecodeFP8(dst []float32, codes []byte, format FP8, scales []float32, run int, rounding Rounding) {
	codes, scales = codes[:len(dst)], scales[:blockCount(len(dst), run)]
	if run == 1 && len(dst) > 1 {
		l.DecodeFP8(dst, codes, format, []float32{1}, len(dst), ToF32)
		l.ScaleRuns(dst, scales, 1)
		l.RoundValues(dst, rounding)
		return
	}
	values := &fp8Values[format]
	eachRun(len(dst), run,
		func(from, to, scale int) int {
			return l.decodeFP8(dst[from:to], codes[from:], scales[scale:], run, int(format), int(rounding))
		},
		func(from, to, scale int) {
			for i := from; i < to; i++ {
				dst[i] = values[codes[i]] * scales[scale]
			}
			Portable.RoundValues(dst[from:to], rounding)
		})
}
