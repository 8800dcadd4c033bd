package format_test

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// int8Config has a group of 8-bit weights with the given members, and one of 4-bit weights.
func int8Config(members string) string {
	return quantized(`{"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {
		"a": {"weights": {"type": "int", "num_bits": 8` + members + `}},
		"b": {"weights": {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": false}}}}`)
}

// storeInt8 packs signed codes as compressed-tensors does: each plus 128, four to a word, the first in the low bits.
func storeInt8(codes []int, scales []float32, rows int) tensors {
	var data []byte
	for four := range slices.Chunk(codes, 4) {
		var word uint32
		for i, code := range four {
			word |= uint32(code+128) << (8 * i)
		}
		data = binary.LittleEndian.AppendUint32(data, word)
	}
	columns := len(codes) / rows
	return tensors{
		"m.weight_packed": {DType: safetensors.I32, Shape: []int{rows, columns / 4}, Data: data},
		"m.weight_scale":  codectest.Floats(bf16, scales, rows, len(scales)/rows),
		"m.weight_shape":  codectest.Integers(safetensors.I64, rows, columns),
	}
}

func TestInt8DecodesByRowsAndByGroups(t *testing.T) {
	const rows, columns = 37, 200
	random := rand.New(rand.NewPCG(1, 2))
	for _, size := range []int{0, 8, 64} {
		width := min(columns, size)
		if size == 0 {
			width = columns
		}
		groups := (columns + width - 1) / width
		codes, scales, want := make([]int, rows*columns), make([]float32, rows*groups), make([]float32, rows*columns)
		for i := range scales {
			scales[i] = float32(1+random.IntN(255)) / 4096 // BF16 holds these
		}
		for i := range codes {
			codes[i] = random.IntN(256) - 128
			want[i] = float32(codes[i]) * scales[i/columns*groups+i%columns/width]
		}
		parts, other := storeInt8(codes, scales, rows), sampleInt4(8, 64, 32)
		maps.Copy(parts, codectest.Packed.Store(other, "other"))
		model := codectest.Open(t, parts.Write(t, int8Config(fmt.Sprintf(`, "group_size": %d`, size))))
		expectValues(t, model, want)
		codectest.SameBits(t, codectest.Values(t, model, "other.weight"), other.Values())
	}
}

func TestInt8EncodesToTheNearestCode(t *testing.T) {
	const rows, columns = 131, 200
	values := codectest.Normals(1, rows*columns, 0.02)
	quant.Portable.Round(values, tensor.BF16)
	clear(values[130*columns:])
	copy(values, []float32{127.5, -127.5, 0.5, 1.5, -2.5}) // the scale is 1, so these are ties

	codes, scales := make([]int, 0, len(values)), make([]float32, 0, rows)
	for row := range slices.Chunk(values, columns) {
		scale := 1.0
		if peak := max(slices.Max(row), -slices.Min(row)); peak > 0 {
			fraction, exponent := math.Frexp(float64(peak) / 127.5)
			scale = math.Ldexp(math.RoundToEven(fraction*256), exponent-8) // BF16 has 8 significant bits
		}
		scales = append(scales, float32(scale))
		for _, value := range row {
			codes = append(codes, min(int(math.RoundToEven(float64(value)/scale)), 127))
		}
	}
	if diff := cmp.Diff(storeInt8(codes, scales, rows), encode(format.Int8{}, values, rows, columns)); diff != "" {
		t.Error(diff)
	}
}

func TestInt8ScalesKeepEveryMagnitudeInBounds(t *testing.T) {
	ranges := map[tensor.DType][2]float32{
		tensor.F16: {0x1p-24, 65504}, tensor.BF16: {0x1p-133, 0x1.FEp127}, tensor.F32: {0x1p-149, math.MaxFloat32},
	}
	for dtype, ends := range ranges {
		step := math.Pow(float64(ends[0])/float64(ends[1]), 1.0/50_000)
		for peak := float64(ends[1]); peak >= float64(ends[0]); peak *= step {
			source, decoded, codes := []float32{float32(peak), float32(-peak), float32(peak / 3)}, make([]float32,
				3), make([]byte, 3)
			quant.Portable.Round(source, dtype)
			grid := must(quant.NewScaleGrid([]int{3}, nil, []float32{quant.Int8Scale(source[0], dtype)}, nil))
			quant.Fast.EncodeInt8(codes, source, 0, grid)
			weight := &quant.Int8{Codes: codes, Grid: grid, Dims: []int{3}, Rounding: tensor.F32}
			weight.Decode(decoded, 0)
			if _, bad := weight.Check(quant.Fast, source, decoded, 0); bad >= 0 || quant.Fast.FirstBeyond(decoded, dtype) >= 0 {
				t.Fatalf("%v: %v became %v", dtype, source, decoded)
			}
		}
	}
}

func TestInt8CheckFindsAWrongCode(t *testing.T) {
	values := codectest.Normals(2, 64*64, 0.02)
	for _, damaged := range []int{-1, 0, 777, len(values) - 1} {
		parts := encode(format.Int8{}, values, 64, 64)
		if damaged >= 0 {
			parts["m.weight_packed"].Data[damaged] ^= 2
		}
		model := codectest.Open(t, parts.Write(t, int8Config("")))
		weight, _ := model.Weight("m.weight")
		if _, bad := must(weight.Decoder()).Check(quant.Fast, values, codectest.Values(t, model, "m.weight"),
			0); bad != damaged {
			t.Errorf("the check stops at element %d, want %d", bad, damaged)
		}
	}
}

func TestBadInt8IsRefused(t *testing.T) {
	for _, test := range []struct {
		members, phrase string
		damage          func(tensors)
	}{
		{`, "symmetric": false`, "int8", func(tensors) {}},
		{`, "actorder": "group"`, "int8", func(tensors) {}},
		{`, "group_size": 4`, "group sizes, [4]", func(tensors) {}},
		{"", "no shard holds m.weight_scale", func(parts tensors) { delete(parts, "m.weight_scale") }},
		{"", "no shard holds m.weight_shape", func(parts tensors) { delete(parts, "m.weight_shape") }},
		{"", "should be BF16 [2 1]", func(parts tensors) { parts["m.weight_scale"] = codectest.Zeros(bf16, 3, 1) }},
		{"", "m.weight_shape", func(parts tensors) { parts["m.weight_shape"] = codectest.Integers(safetensors.I64, 2, 400) }},
		{"", "NaN", func(parts tensors) {
			parts["m.weight_scale"] = codectest.Floats(f32, []float32{1, float32(math.NaN())}, 2, 1)
		}},
	} {
		parts := storeInt8(make([]int, 16), []float32{1, 1}, 2)
		test.damage(parts)
		expectRefusal(t, parts.Write(t, int8Config(test.members)), test.phrase)
	}
}
