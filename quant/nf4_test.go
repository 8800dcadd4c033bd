package quant

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/tensor"
)

func TestNestedCodebookIsThatOfBitsandbytes(t *testing.T) {
	const want = "e732639a65f497b4ad684bb166a4467708255edd5207757de8b8f0c7e1fda89c"
	if got := fmt.Sprintf("%x", sha256.Sum256(bytesOf(NestedCodebook()))); got != want {
		t.Errorf("SHA-256 is %s", got)
	}
}

func TestNF4DecodesAnyRun(t *testing.T) {
	eachLevel(t, func(t *testing.T, k Kernels) {
		for seed := range 60 {
			r := seeded(seed)
			count, size := pick(r, 1, 63, 777, 4096, 20001), pick(r, 32, 64, 64, 128, 4096)
			absmax := normals(r, ceilDiv(count, size), 1)
			w := &NF4{Dims: []int{count}, Rounding: pick(r, roundings...), BlockSize: size, Codebook: normals(r, 16, 1)}
			w.Codes, w.Absmax = randomBytes(r, (count+1)/2), append([]byte{0}, bytesOf(absmax)...)[1:]
			if seed%2 == 1 {
				nested := &Nested{BlockSize: pick(r, 32, 256, 512), Codebook: normals(r, 256, 1), Offset: r.Float32()}
				nested.Absmax = normals(r, ceilDiv(len(absmax), nested.BlockSize), 1)
				w.Absmax, w.Nested = randomBytes(r, len(absmax)), nested
				for i, code := range w.Absmax {
					absmax[i] = roundedProduct(nested.Codebook[code], nested.Absmax[i/nested.BlockSize], tensor.F32) + nested.Offset
				}
			}
			if err := w.Validate(); err != nil {
				t.Fatal(err)
			}
			want := make([]float32, count)
			for i := range want {
				nibbles := [2]byte{w.Codes[i/2] / 16, w.Codes[i/2] % 16}
				want[i] = roundedProduct(w.Codebook[nibbles[i%2]], absmax[i/size], w.Rounding)
			}
			mustEqual(t, decodeWeight(k, w), want, seed)
			for range 10 {
				first, end := randomRun(r, count)
				got := make([]float32, end-first)
				w.DecodeWith(k, got, first)
				mustEqual(t, got, want[first:end], seed, first)
			}
		}
	})
}

func TestEncodeNF4IgnoresHowATensorIsCut(t *testing.T) {
	values := normals(seeded(0), 100*NF4BlockSize+13, 0.02)
	want := encodeWeight(Portable, values, tensor.F32, false)
	eachLevel(t, func(t *testing.T, k Kernels) {
		for _, tile := range []int{64, 192, 4096} {
			codes, absmax := make([]byte, len(want.Codes)), make([]float32, 101)
			for first := 0; first < len(values); first += tile {
				k.EncodeNF4(codes[first/2:], absmax[first/NF4BlockSize:], values[first:min(first+tile, len(values))])
			}
			if !bytes.Equal(codes, want.Codes) || !bytes.Equal(bytesOf(absmax), want.Absmax) {
				t.Errorf("tiles of %d give other bytes", tile)
			}
		}
	})
}

func TestNestedSearchFindsTheNearestEntry(t *testing.T) {
	search, r := nestedSearch(), seeded(0)
	inputs := []float32{-1, 1, 0, float32(math.Copysign(0, -1)), 1e-40}
	for code := range 255 {
		boundary := (nestedCodebook[code] + nestedCodebook[code+1]) / 2
		inputs = append(inputs, math.Nextafter32(boundary, -1), math.Nextafter32(boundary, 1))
	}
	for range 20000 {
		inputs = append(inputs, float32((2*r.Float64()-1)*math.Pow(10, -7*r.Float64())))
	}
	for _, x := range inputs {
		distance := func(entry float32) float64 { return math.Abs(float64(entry) - float64(x)) }
		chosen := nestedCodebook[search.Code(x)]
		if nearer := slices.IndexFunc(nestedCodebook[:], func(entry float32) bool {
			return distance(entry) < distance(chosen)
		}); nearer >= 0 {
			t.Fatalf("%v became %v, but %v is nearer", x, chosen, nestedCodebook[nearer])
		}
	}
}

func TestZeroAndConstantWeightsSurviveExactly(t *testing.T) {
	for _, value := range []float32{0, 0.25, -3} {
		for _, nested := range []bool{false, true} {
			values := slices.Repeat([]float32{value}, 300*NF4BlockSize)
			w := encodeWeight(Fast, values, tensor.BF16, nested)
			if err := w.Validate(); err != nil {
				t.Fatal(err)
			}
			mustEqual(t, decodeWeight(Fast, w), values, value, nested)
		}
	}
	if err := encodeWeight(Fast, nil, tensor.BF16, true).Validate(); err != nil {
		t.Errorf("an empty weight: %v", err)
	}
}

func TestValidateNamesTheFault(t *testing.T) {
	for want, damage := range map[string]func(w *NF4){
		"negative or too large":          func(w *NF4) { w.Dims = []int{-10, -100} },
		"dtype I32":                      func(w *NF4) { w.Rounding = tensor.I32 },
		"block size 0":                   func(w *NF4) { w.BlockSize = 0 },
		"block size 96":                  func(w *NF4) { w.BlockSize = 96 },
		"block size 8192":                func(w *NF4) { w.BlockSize = 8192 },
		"500 bytes of codes, not 499":    func(w *NF4) { w.Codes = w.Codes[1:] },
		"codebook has 15 values":         func(w *NF4) { w.Codebook = w.Codebook[1:] },
		"codebook holds NaN":             func(w *NF4) { w.Codebook[3] = nan },
		"16 bytes of absmax, not 15":     func(w *NF4) { w.Absmax = w.Absmax[1:] },
		"64 bytes of absmax, not 16":     func(w *NF4) { w.Nested = nil },
		"nested block size -256":         func(w *NF4) { w.Nested.BlockSize = -256 },
		"nested codebook has 0 values":   func(w *NF4) { w.Nested.Codebook = nil },
		"nested absmax has 0 values":     func(w *NF4) { w.Nested.Absmax = nil },
		"nested absmax holds NaN or inf": func(w *NF4) { w.Nested.Absmax[0] = inf },
		"nested offset holds NaN":        func(w *NF4) { w.Nested.Offset = nan },
	} {
		w := encodeWeight(Fast, normals(seeded(0), 1000, 1), tensor.BF16, true)
		damage(w)
		if err := w.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTilesAllocateNothing(t *testing.T) {
	for name, work := range tileJobs(Fast, 2048) {
		if allocations := testing.AllocsPerRun(5, work); allocations > 0 {
			t.Errorf("%s allocates %v times", name, allocations)
		}
	}
}
