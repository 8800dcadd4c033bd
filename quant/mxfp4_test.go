package quant

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// e2m1 reads a code as a sign, two bits of exponent with a bias of 1, and one bit of fraction.
func e2m1(code byte) float64 {
	exponent, value := int(code>>1&3), float64(code&1)/2
	if exponent > 0 {
		value = math.Ldexp(1+value, exponent-1)
	}
	return math.Copysign(value, 0.5-float64(code>>3))
}

func TestMXFP4DecodesAnyRunWithEveryExponent(t *testing.T) {
	const elements = E8M0NaN * MXFP4BlockSize
	random := rand.New(rand.NewPCG(4, 32))
	w := &MXFP4{Dims: []int{1, elements}, Rounding: tensor.BF16, Codes: make([]byte, elements/2)}
	for i := range w.Codes {
		w.Codes[i] = byte(random.Uint32())
	}
	for exponent := range byte(E8M0NaN) {
		w.Exponents = append(w.Exponents, exponent)
	}
	for _, level := range simd.Levels() {
		for run := range 40 {
			first, got := 0, make([]float32, elements)
			if run > 0 {
				first = random.IntN(elements)
				got = got[:random.IntN(elements-first)>>(run%8)]
			}
			w.DecodeWith(Kernels{level}, got, first)
			for i, value := range got {
				at := first + i
				want := float32(math.Ldexp(e2m1(w.Codes[at/2]>>(at%2*4)&15), at/MXFP4BlockSize-127))
				if math.Float32bits(value) != math.Float32bits(want) {
					t.Fatalf("%v: element %d is %g, want %g", level, at, value, want)
				}
			}
		}
	}
}

func TestMXFP4CheckAllowsRoundingAndClippingOnly(t *testing.T) {
	// The codes stand for 0, 1, 8 and 12.
	w := &MXFP4{Dims: []int{1, 32}, Rounding: tensor.F32, Codes: make([]byte, 16), Exponents: []byte{128}}
	w.Codes[0], w.Codes[1] = 0x10, 0x76
	decoded := make([]float32, 4)
	w.Decode(decoded, 0)
	for want, source := range map[int][]float32{-1: {0.5, 1.5, 10, 15.9}, 0: {0.6, 1, 8, 12}, 2: {0, 1, 6, 12}} {
		if _, bad := w.Check(Fast, source, decoded, 0); bad != want {
			t.Errorf("%v against %v: the first fault is at %d, want %d", decoded, source, bad, want)
		}
	}
}
