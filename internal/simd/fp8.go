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

// The formats. The generator relies on the order of the first two; the others are decoded by table.
const (
	E4M3 FP8 = iota
	E5M2
	E4M3FNUZ
	E5M2FNUZ
)

var fp8Values = func() (values [4][256]float32) {
	for code := range 256 {
		values[E4M3][code] = fp8Value(code, 3, 7)
		values[E5M2][code] = float16.Frombits(uint16(code) << 8).Float32()
		values[E4M3FNUZ][code] = fp8Value(code, 3, 8)
		values[E5M2FNUZ][code] = fp8Value(code, 2, 16)
	}
	nan := float32(math.NaN())
	values[E4M3][0x7F], values[E4M3][0xFF], values[E4M3FNUZ][0x80], values[E5M2FNUZ][0x80] = nan, nan, nan, nan
	return values
}()

func fp8Value(code, mantissaBits, bias int) float32 {
	exponent, mantissa := code&0x7F>>mantissaBits, code&(1<<mantissaBits-1)
	if exponent > 0 {
		mantissa += 1 << mantissaBits
	}
	value := math.Ldexp(float64(mantissa), max(exponent, 1)-bias-mantissaBits)
	if code&0x80 != 0 {
		value = -value
	}
	return float32(value)
}

// DecodeFP8 sets dst[i] to the F32 product of codes[i] and scales[i/run], and rounds it.
func (l Level) DecodeFP8(dst []float32, codes []byte, format FP8, scales []float32, run int, rounding Rounding) {
	codes, scales = codes[:len(dst)], scales[:blockCount(len(dst), run)]
	values := &fp8Values[format]
	if run == 1 || format > E5M2 {
		l.DecodeBytes(dst, codes, values, 1, math.Float32frombits(1<<31)) // adding -0 changes nothing
		l.ScaleRuns(dst, scales, run)
		l.RoundValues(dst, rounding)
		return
	}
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

// EncodeE4M3 writes the code nearest to values[i]*scales[i/run], ties to even, and saturates at ±448.
func (l Level) EncodeE4M3(codes []byte, values, scales []float32, run int) {
	codes, scales = codes[:len(values)], scales[:blockCount(len(values), run)]
	eachRun(len(values), run,
		func(from, to, scale int) int { return l.encodeE4M3(codes[from:], values[from:to], scales[scale:], run) },
		func(from, to, scale int) {
			for i := from; i < to; i++ {
				codes[i] = e4m3Code(values[i] * scales[scale])
			}
		})
}

// e4m3Code lets the F32 adder round: beside 2^20 times the value's power of two, three of its mantissa bits survive.
func e4m3Code(value float32) byte {
	const largest, leastNormal, exponentBits = 0x43E00000, 0x3C800000, 0x7F800000 // 448 and 2^-6
	size := min(magnitudeBits(value), largest)
	binade := max(size&exponentBits, leastNormal)
	carrier := binade + 20<<23
	steps := math.Float32bits(math.Float32frombits(size)+math.Float32frombits(carrier)) - carrier
	return byte(steps + (binade-leastNormal)>>20 + math.Float32bits(value)>>31<<7)
}

// FirstNotNear returns the first index at which decoded is further from source than both
// relative times the source and floor times scales[i/run], or -1. NaN is never near.
func (l Level) FirstNotNear(source, decoded, scales []float32, run int, relative, floor float32) int {
	decoded, scales = decoded[:len(source)], scales[:blockCount(len(source), run)]
	bad := -1
	eachRun(len(source), run,
		func(from, to, scale int) int {
			return l.skipNear(source[from:to], decoded[from:], scales[scale:], run, relative, floor)
		},
		func(from, to, scale int) {
			for i := from; i < to && bad < 0; i++ {
				allowed := max(magnitude(source[i]*relative), magnitude(scales[scale]*floor))
				if !(magnitude(source[i]-decoded[i]) <= allowed) {
					bad = i
				}
			}
		})
	return bad
}
