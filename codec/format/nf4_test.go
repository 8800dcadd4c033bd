package format_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

const nf4State = "m.weight.quant_state.bitsandbytes__nf4"

func text(data []byte) stored {
	return stored{DType: safetensors.U8, Shape: []int{len(data)}, Data: data}
}

func TestNF4AsBitsandbytesStoresIt(t *testing.T) {
	const count = 3 * 33 // odd, with a short last block
	codes, absmax, codebook, want := make([]byte, 50), []float32{2, 0.5}, quant.NF4Codebook(), make([]float32, count)
	for i := range want {
		codes[i/2] |= byte(i*7%16) << (4 - i%2*4)
		want[i] = codebook[i*7%16] * absmax[i/64]
	}
	// Codes may be labelled as any dtype, for FSDP's sake.
	for dtype, length := range map[safetensors.DType]int{safetensors.U8: 50, bf16: 25} {
		expectValues(t, codectest.Open(t, tensors{
			"m.weight":           {DType: dtype, Shape: []int{length, 1}, Data: codes},
			"m.weight.absmax":    codectest.Floats(f32, absmax, 2),
			"m.weight.quant_map": codectest.Floats(f32, codebook, 16),
			nf4State:             text([]byte(`{"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [3, 33]}`)),
		}.Write(t, "{}")), want)
	}
}

func TestNF4RoundTrip(t *testing.T) {
	for _, shape := range [][]int{{1, 1}, {7, 9}, {300, 70}} {
		values := codectest.Normals(5, shape[0]*shape[1], 0.02)
		clear(values[len(values)/2:][:min(130, len(values)/4)])
		quant.Portable.Round(values, tensor.BF16)
		for _, encoding := range []format.NF4{{}, {DoubleQuant: true}} {
			model := codectest.Open(t, encode(encoding, values, shape...).Write(t, "{}"))
			weight, _ := model.Weight("m.weight")
			difference, bad := must(weight.Decoder()).Check(quant.Fast, slices.Clone(values),
				codectest.Values(t, model, "m.weight"), 0)
			if bad >= 0 || !(difference.Relative() < 0.11) || !slices.Equal(weight.Shape, shape) {
				t.Errorf("%v %+v: shape %v, error %v, bad element %d", shape, encoding, weight.Shape, difference.Relative(), bad)
			}
		}
	}
}

func TestBadNF4IsRefused(t *testing.T) {
	sound := func() tensors { return encode(format.NF4{DoubleQuant: true}, codectest.Normals(6, 256, 1), 4, 64) }
	for _, edit := range [][2]string{
		{"[4, 64]", "[4, 65]"}, {"[4, 64]", "[-4, -64]"}, {"[4, 64]", "[4611686018427387908, 64]"},
		{`"blocksize": 64`, `"blocksize": 0`},
		{`"blocksize": 64`, `"blocksize": 65`}, {`"nested_blocksize": 256`, `"nested_blocksize": 7`}, {"bfloat16", "int8"},
		{`"nf4"`, `"fp4"`},
		{"nested_offset", "offset"}, {"{", ""},
	} {
		t.Run(edit[1], func(t *testing.T) {
			parts := sound()
			parts[nf4State] = text(bytes.Replace(parts[nf4State].Data, []byte(edit[0]), []byte(edit[1]), 1))
			expectRefusal(t, parts.Write(t, "{}"), "m.weight")
		})
	}
	for name := range sound() {
		t.Run(fmt.Sprint("without ", name), func(t *testing.T) {
			parts := sound()
			delete(parts, name)
			expectRefusal(t, parts.Write(t, "{}"), "m.weight")
		})
	}
	parts := sound()
	parts["m.weight.nested_absmax"] = codectest.Floats(f32, []float32{float32(math.NaN())}, 1)
	expectRefusal(t, parts.Write(t, "{}"), "nested_absmax", "NaN")
}
