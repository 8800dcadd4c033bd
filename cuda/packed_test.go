//go:build cuda

package cuda

import (
	"fmt"
	"math"
	"testing"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/tensortest"
)

var roundings = []tensor.DType{tensor.F32, tensor.BF16, tensor.F16}

// expectSameBits decodes runs that take the vector path and the scalar one. Any NaN matches another.
func expectSameBits(t *testing.T, b *backend, name string, w tensor.Packed) {
	t.Helper()
	memory, err := b.BorrowPacked(w)
	succeed(t, err)
	defer b.Free(memory)
	count := elements(w.Shape())
	for _, run := range [][2]int{{0, count}, {24, count&^7 - 32}, {3, count - 4}} {
		got, want := make([]float32, run[1]), make([]float32, run[1])
		w.Decode(want, run[0])
		result := b.scratch(tensor.F32, run[1])
		b.Unpack(result, memory, run[0])
		succeed(t, b.Read(floatBytes(got), result))
		b.Free(result.Buffer)
		for i := range want {
			if math.Float32bits(got[i]) != math.Float32bits(want[i]) && (got[i] == got[i] || want[i] == want[i]) {
				t.Fatalf("%s, %v: element %d is %x, want %x", name, w.DType(), run[0]+i, got[i], want[i])
			}
		}
	}
}

func TestEveryFP8CodeDecodesAsOnTheCPU(t *testing.T) {
	b, random := open(t).(*backend), seeded()
	for _, c := range []struct{ shape, block []int }{
		{[]int{24, 256}, []int{1, 256}},
		{[]int{24, 256}, []int{24, 256}},
		{[]int{37, 200}, []int{16, 64}},
		{[]int{37, 200}, []int{5, 12}},
		{[]int{29, 101}, []int{8, 8}},
		{[]int{9, 304}, []int{9, 1}},
		{[]int{3, 20, 48}, []int{1, 8, 16}},
	} {
		for _, format := range []quant.FP8Format{quant.E4M3, quant.E5M2, quant.E4M3FNUZ, quant.E5M2FNUZ} {
			for _, rounding := range roundings {
				w := sampleFP8(random, rounding, format, c.shape, c.block)
				for i := range w.Codes {
					w.Codes[i] = byte(i)
				}
				// Scales that reach subnormal and overflowing products.
				for i, scale := range w.Grid.Values() {
					w.Grid.Values()[i] = scale * []float32{1, 1e-38, 1e-6, 1e3}[i%4]
				}
				expectSameBits(t, b, fmt.Sprint(format, c), w)
			}
		}
	}
}

func TestNF4DecodesAsOnTheCPU(t *testing.T) {
	b, random := open(t).(*backend), seeded()
	for _, shape := range [][]int{{160, 256}, {131, 67}} {
		for _, blockSize := range []int{32, 64, 4096} {
			for _, rounding := range roundings {
				w := sampleNF4(random, rounding, false, shape...)
				absmax := normalValues(random, ceilDiv(elements(shape), blockSize))
				w.BlockSize, w.Absmax, w.Codebook = blockSize, floatBytes(absmax), normalValues(random, 16)
				expectSameBits(t, b, fmt.Sprint("plain ", shape, blockSize), w)
				w.Absmax, w.Nested = quant.DoubleQuantize(absmax)
				expectSameBits(t, b, fmt.Sprint("nested ", shape, blockSize), w)
			}
		}
	}
}

func TestMXFP4DecodesAsOnTheCPU(t *testing.T) {
	b, random := open(t).(*backend), seeded()
	for _, rounding := range roundings {
		w := &quant.MXFP4{Dims: []int{85, 96}, Rounding: rounding, Codes: make([]byte, 85*96/2)}
		for i := range w.Codes {
			w.Codes[i] = byte(random.Uint32())
		}
		for exponent := range byte(quant.E8M0NaN) {
			w.Exponents = append(w.Exponents, exponent)
		}
		expectSameBits(t, b, "MXFP4", w)
	}
}

func TestInt4DecodesAsOnTheCPU(t *testing.T) {
	b, random := open(t).(*backend), seeded()
	for _, c := range [][3]int{{24, 256, 128}, {9, 200, 64}, {13, 67, 67}, {7, 96, 12}} {
		for _, rounding := range roundings {
			w := sampleInt4(random, rounding, c[0], c[1], c[2])
			expectSameBits(t, b, fmt.Sprint("in order ", c), w)
			for _, column := range random.Perm(c[1]) {
				w.Groups = append(w.Groups, int32(column/w.GroupSize))
			}
			expectSameBits(t, b, fmt.Sprint("out of order ", c), w)
		}
	}
}

func TestFormatWithoutAKernelDecodesAsOnTheCPU(t *testing.T) {
	for _, dtype := range roundings {
		expectSameBits(t, open(t).(*backend), dtype.String(), tensortest.FakePacked(dtype, 70, 67))
	}
}

func TestRefusesWhatItCannotDecode(t *testing.T) {
	b := open(t)
	nf4 := sampleNF4(seeded(), tensor.BF16, false, 8, 64)
	nf4.Codes = nf4.Codes[1:]
	_, err := b.BorrowPacked(nf4)
	expectError(t, err, "bytes of codes")

	fp8 := sampleFP8(seeded(), tensor.BF16, quant.E4M3, []int{8, 8}, []int{8, 8})
	fp8.Codes = fp8.Codes[1:]
	_, err = b.BorrowPacked(fp8)
	expectError(t, err, "63 FP8 codes")
}

func TestAFormatWithoutAKernelDecodesAsOnTheCPU(t *testing.T) {
	type unknownFormat struct{ tensor.Packed }
	b, random := open(t).(*backend), seeded()
	for _, rounding := range roundings {
		expectSameBits(t, b, "no kernel", unknownFormat{sampleInt4(random, rounding, 50, 96, 32)})
	}
}
