package quant

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
)

// awkwardWeight mixes kinds of block that strain the bound, at magnitudes from subnormal up to limit.
func awkwardWeight(r *rand.Rand, limit float64) []float32 {
	values := make([]float32, pick(r, 1+r.IntN(300), 1+r.IntN(20000)))
	top, spread := limit*math.Exp2(-r.Float64()*(math.Log2(limit)+150)), pick(r, 0, 0.01, 2, 40)
	for block := range slices.Chunk(values, NF4BlockSize) {
		peak, kind := top*math.Exp2(-r.Float64()*spread), r.IntN(8)
		for i := range block {
			x := 2*r.Float64() - 1
			switch kind {
			case 0:
				x = 0
			case 1:
				x = 1
			case 2: // one-signed
				x = -math.Abs(x)
			case 3: // dwarfed by one outlier
				x *= 1e-4
			case 4: // in the middle of the widest gap
				x = -0.8480964 + x*0.004
			}
			block[i] = float32(x * peak)
		}
		if kind > 2 {
			block[r.IntN(len(block))] = float32(pick(r, peak, -peak))
		}
	}
	return values
}

func TestCheckPassesHonestEncodings(t *testing.T) {
	eachLevel(t, func(t *testing.T, k Kernels) {
		for seed := range 1000 {
			r := seeded(seed + 1000*int(k.level))
			rounding, limit := pick(r, roundings...), 3e38
			if rounding == tensor.F16 {
				limit = 6e4
			}
			source := awkwardWeight(r, limit)
			loaded := slices.Clone(source)
			k.Round(loaded, pick(r, tensor.F32, rounding))
			w := encodeWeight(k, loaded, rounding, r.IntN(3) > 0)
			if w.Nested != nil && r.IntN(4) == 0 {
				useOlderNestedCodebook(w, loaded)
			}
			decoded := decodeWeight(k, w)
			first := r.IntN(ceilDiv(len(source), NF4BlockSize)) * NF4BlockSize * r.IntN(2)
			measured, bad := w.Check(k, source[first:], decoded[first:], first)
			if bad >= 0 {
				t.Fatalf("seed %d, %v: %v became %v", seed, rounding, source[first+bad], decoded[first+bad])
			}
			if want := k.Compare(source[first:], decoded[first:]); measured != want {
				t.Fatalf("seed %d: the error is %+v, want %+v", seed, measured, want)
			}
		}
	})
}

// useOlderNestedCodebook does as bitsandbytes 0.49, whose first entry is -1.
func useOlderNestedCodebook(w *NF4, values []float32) {
	nested, absmax := w.Nested, make([]float32, len(w.Absmax))
	Portable.level.BlockPeaks(absmax, values, NF4BlockSize)
	nested.Codebook[0] = -1
	for i, code := range w.Absmax {
		if code == 0 && (absmax[i]-nested.Offset)/nested.Absmax[i/NestedBlockSize] > (nested.Codebook[1]-1)/2 {
			w.Absmax[i] = 1
		}
	}
}

func TestHalfGapsFitTheCodebooks(t *testing.T) {
	const tableStep = 2.0 / 65535 // of the table in which bitsandbytes looks nested codes up
	older := NestedCodebook()
	older[0] = -1
	for _, c := range []struct {
		codebook []float32
		halfGap  float64
	}{{NF4Codebook(), nf4HalfGap}, {older, nestedHalfGap - tableStep}} {
		widest := Portable.Compare(c.codebook[1:], c.codebook[:len(c.codebook)-1]).Max
		if margin := 2 * c.halfGap / widest; !(margin > 1 && margin < 1.02) {
			t.Errorf("%v is not just over half of the widest gap, %v", c.halfGap, widest)
		}
	}
}

func TestCheckCatchesFaults(t *testing.T) {
	const side = 192
	source := normals(seeded(0), side*side, 0.02)
	transposed := make([]float32, len(source))
	for i := range transposed {
		transposed[i] = source[i%side*side+i/side]
	}
	scaleAbsmax := func(w *NF4, factor float32) {
		if w.Nested != nil {
			w.Nested.Absmax[2] *= factor
			return
		}
		Fast.Narrow(w.Absmax[4*500:], []float32{floatsOf(w.Absmax)[500] * factor}, tensor.F32)
	}
	faults := map[string]func(w *NF4){
		"swapped nibbles": func(w *NF4) {
			for i, pair := range w.Codes {
				w.Codes[i] = pair<<4 | pair>>4
			}
		},
		"one flipped bit":   func(w *NF4) { w.Codes[9000] ^= 0x80 },
		"transposed":        func(w *NF4) { *w = *encodeWeight(Fast, transposed, w.Rounding, w.Nested != nil) },
		"shifted absmax":    func(w *NF4) { copy(w.Absmax, w.Absmax[4:]) },
		"zeroed absmax":     func(w *NF4) { clear(w.Absmax) },
		"absmax a bit high": func(w *NF4) { scaleAbsmax(w, 1.1) },
		"absmax far high":   func(w *NF4) { scaleAbsmax(w, 1e6) },
		"absmax NaN":        func(w *NF4) { scaleAbsmax(w, nan) },
		"absmax infinite":   func(w *NF4) { scaleAbsmax(w, inf) },
		"reversed codebook": func(w *NF4) { slices.Reverse(w.Codebook) },
		"dropped offset":    func(w *NF4) { w.Nested.Offset = 0 },
		"offset a bit low":  func(w *NF4) { w.Nested.Offset *= 0.97 },
	}
	eachLevel(t, func(t *testing.T, k Kernels) {
		for name, damage := range faults {
			for _, nested := range []bool{true, false} {
				if !nested && (name == "dropped offset" || name == "offset a bit low") {
					continue
				}
				w := encodeWeight(k, source, tensor.BF16, nested)
				damage(w)
				if _, bad := w.Check(k, source, decodeWeight(k, w), 0); bad < 0 {
					t.Errorf("%s passed, nested = %v", name, nested)
				}
			}
		}
	})
}

func TestCheckPointsAtTheElement(t *testing.T) {
	const first = 3 * NF4BlockSize
	eachLevel(t, func(t *testing.T, k Kernels) {
		r := seeded(0)
		source := normals(r, 300*NF4BlockSize+7, 1)
		w := encodeWeight(k, source, tensor.F16, true)
		for trial := range 200 {
			source, decoded := slices.Clone(source[first:]), decodeWeight(k, w)[first:]
			at := r.IntN(len(source))
			if trial < 10 {
				at = len(source) - 1 - trial
			}
			decoded[at] += pick(r, nan, inf, -inf, 2, -2)
			if trial%4 == 0 {
				source[at], decoded[at] = inf, inf
			}
			if _, bad := w.Check(k, source, decoded, first); bad != at {
				t.Fatalf("%v for %v at %d was reported at %d", decoded[at], source[at], at, bad)
			}
		}
	})
}
