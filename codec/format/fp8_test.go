package format_test

import (
	"encoding/json"
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
)

const blocks128 = `{"quant_method": "fp8", "weight_block_size": [128, 128]}`

// fp8Codes cycles through every code that is not NaN.
func fp8Codes(shape ...int) stored {
	codes := codectest.Zeros(e4m3, shape...)
	for i := range codes.Data {
		codes.Data[i] = byte(i%127 | i/127%2<<7)
	}
	return codes
}

// powersOfTwo returns scales that every dtype holds, with no two neighbours alike.
func powersOfTwo(dtype safetensors.DType, shape ...int) (stored, []float32) {
	values, exponents := make([]float32, safetensors.Info{Shape: shape}.Elements()), []byte{}
	for i := range values {
		values[i], exponents = float32(math.Ldexp(1, i%11-9)), append(exponents, byte(127+i%11-9))
	}
	if dtype == safetensors.U8 || dtype == safetensors.F8E8M0 {
		return stored{DType: dtype, Shape: shape, Data: exponents}, values
	}
	return codectest.Floats(dtype, values, shape...), values
}

func compressedFP8(weights string) string {
	return `{"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": null}, "b": {"weights": {"type": "float", "num_bits": 8` + weights + `}}}}`
}

func TestEveryFP8Flavour(t *testing.T) {
	const modelOpt = `{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "fp8_pb_wo", "group_size": null}}`
	whole, byRow := func(_, _, _ int) int { return 0 }, func(_, r, _ int) int { return r }
	inBlocks := func(high, wide, across int) func(e, r, c int) int {
		return func(_, r, c int) int { return r/high*across + c/wide }
	}
	for name, c := range map[string]struct {
		settings, sideFile, scale string
		dtype                     safetensors.DType
		shape, scaleShape         []int
		index                     func(expert, row, column int) int
	}{
		"partial edge blocks":   {blocks128, "", "weight_scale_inv", f32, []int{576, 200}, []int{5, 2}, inBlocks(128, 128, 2)},
		"block from the config": {blocks128, "", "weight_scale_inv", f32, []int{1000, 8}, []int{8, 1}, inBlocks(128, 128, 1)},
		"E8M0": {blocks128, "", "scale", safetensors.F8E8M0, []int{130, 256}, []int{2, 2},
			inBlocks(128, 128, 2)},
		"vLLM tensor": {`{"quant_method": "fp8"}`, "", "weight_scale", f32, []int{9, 40}, []int{1}, whole},
		"transformers tensor": {`{"quant_method": "fp8", "weight_block_size": null}`, "", "weight_scale_inv", f32,
			[]int{9, 40}, []int{}, whole},
		"mxfp8": {`{"quant_method": "mxfp8"}`, "", "weight_scale_inv", safetensors.U8, []int{9, 96},
			[]int{9, 3}, inBlocks(1, 32, 3)},
		"fbgemm":             {`{"quant_method": "fbgemm_fp8"}`, "", "weight_scale", f32, []int{9, 40}, []int{9, 1}, byRow},
		"compressed channel": {compressedFP8(""), "", "weight_scale", bf16, []int{9, 40}, []int{9, 1}, byRow},
		"compressed group": {compressedFP8(`, "group_size": 16`), "", "weight_scale", safetensors.F16, []int{9, 48},
			[]int{9, 3}, inBlocks(1, 16, 3)},
		"compressed block": {compressedFP8(`, "block_structure": [4, 32]`), "", "weight_scale", bf16, []int{9, 40},
			[]int{3, 2}, inBlocks(4, 32, 2)},
		"modelopt square rows": {`{"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}`, "", "weight_scale", f32, []int{20, 20},
			[]int{20}, byRow},
		"modelopt's own file": {"null", modelOpt, "weight_scale", f32, []int{256, 384}, []int{2, 1, 3, 1},
			inBlocks(128, 128, 3)},
		"mistral rows": {"null", "", "qscale_weight", bf16, []int{9, 40}, []int{9}, byRow},
		"fused experts": {blocks128, "", "weight_scale_inv", f32, []int{3, 256, 130}, []int{3, 2, 2},
			func(e, r, c int) int { return 4*e + r/128*2 + c/128 }},
		"a scale to an expert": {blocks128, "", "weight_scale", f32, []int{4, 4, 4}, []int{4}, func(e, _, _ int) int {
			return e
		}},
		"fbgemm gate and up": {`{"quant_method": "fbgemm_fp8"}`, "", "weight_scale", f32, []int{2, 8, 16},
			[]int{2, 1, 16}, func(e, _, c int) int { return 16*e + c }},
		"fbgemm square down": {`{"quant_method": "fbgemm_fp8"}`, "", "weight_scale", f32, []int{2, 8, 8}, []int{2, 8, 1},
			func(e, _, c int) int { return 8*e + c }},
	} {
		t.Run(name, func(t *testing.T) {
			codes := fp8Codes(c.shape...)
			scale, scales := powersOfTwo(c.dtype, c.scaleShape...)
			files := map[string][]byte{
				"config.json":   []byte(quantized(c.settings)),
				"a.safetensors": tensors{"m.weight": codes, "m.input_scale": codectest.Zeros(f32)}.File(t),
				"b.safetensors": tensors{"m." + c.scale: scale}.File(t),
				"model.safetensors.index.json": must(json.Marshal(map[string]any{"weight_map": map[string]string{
					"m.weight": "a.safetensors", "m.input_scale": "a.safetensors", "m." + c.scale: "b.safetensors",
				}})),
			}
			if c.sideFile != "" {
				files["hf_quant_config.json"] = []byte("\uFEFF" + c.sideFile)
			}
			model := codectest.Open(t, codectest.Folder(t, files))
			rows, columns := c.shape[len(c.shape)-2], c.shape[len(c.shape)-1]
			want := make([]float32, len(codes.Data))
			for i, code := range codes.Data {
				want[i] = codectest.E4M3(code) * scales[c.index(i/columns/rows, i/columns%rows, i%columns)]
			}
			expectValues(t, model, want)
			if len(model.Weights()) != 1 || len(model.Dropped) != 1 {
				t.Errorf("%d weights, and %v dropped: each scale must be used or dropped", len(model.Weights()), model.Dropped)
			}
		})
	}
}

func TestOtherFP8Types(t *testing.T) {
	for dtype, want := range map[safetensors.DType][]float32{
		safetensors.F8E5M2:     {0x1p-16, 1, -57344},
		safetensors.F8E4M3FNUZ: {0x1p-10, 0.75, -176},
		safetensors.F8E5M2FNUZ: {0x1p-17, 0.5, -28672},
	} {
		codes := stored{DType: dtype, Shape: []int{1, 3}, Data: []byte{0x01, 0x3C, 0xFB}}
		expectValues(t, codectest.Open(t,
			tensors{"m.weight": codes, "m.weight_scale": codectest.Floats(f32, []float32{1})}.Write(t, "{}")), want)
	}
}

func TestBadFP8IsRefused(t *testing.T) {
	zeros, codes, nan := codectest.Zeros, fp8Codes(256, 256), float32(math.NaN())
	twoBlocks := `{"quant_method": "compressed-tensors", "config_groups": {
		"a": {"weights": {"type": "float", "num_bits": 8, "block_structure": [128, 128]}},
		"b": {"weights": {"type": "float", "num_bits": 8, "block_structure": [200, 128]}}}}`
	for name, c := range map[string]struct {
		settings string
		tensors  tensors
		phrases  []string
	}{
		"no scale": {blocks128, tensors{"m.weight": codes}, []string{"m.weight", "no scale"}},
		"oversized grid": {blocks128, tensors{"m.weight": codes, "m.weight_scale_inv": zeros(f32, 4, 4)},
			[]string{"[4 4]", "[256 256]"}},
		"no block size": {"null", tensors{"m.weight": codes, "m.weight_scale_inv": zeros(f32, 2, 2)},
			[]string{"weight_block_size"}},
		"two block sizes": {twoBlocks, tensors{"m.weight": codes, "m.weight_scale": zeros(f32, 2, 2)},
			[]string{"both [128 128] and [200 128]"}},
		"two scales": {blocks128, tensors{"m.weight": codes, "m.weight_scale": zeros(f32), "m.scale": zeros(f32)},
			[]string{"two scales"}},
		"lone scale": {blocks128, tensors{"m.weight": zeros(bf16, 4, 4), "m.weight_scale_inv": zeros(f32)},
			[]string{"m.weight_scale_inv", "no quantized weight"}},
		"NaN scale": {blocks128, tensors{"m.weight": codes, "m.weight_scale": codectest.Floats(f32, []float32{nan})},
			[]string{"m.weight_scale", "NaN"}},
		"NaN exponent": {blocks128, tensors{"m.weight": codes,
			"m.scale": {DType: safetensors.F8E8M0, Data: []byte{255}}}, []string{"m.scale", "NaN"}},
		"integer scale": {blocks128, tensors{"m.weight": codes, "m.weight_scale": zeros(safetensors.I32)},
			[]string{"no type for a scale"}},
		"swapped axes": {blocks128, tensors{"e.down_proj": fp8Codes(2, 128, 256),
			"e.down_proj_scale_inv": zeros(f32, 2, 2, 1)}, []string{"[2 2 1]", "[2 128 256]"}},
		"packed FP4": {blocks128, tensors{"m.weight": zeros(safetensors.I8, 4, 16),
			"m.scale": zeros(safetensors.F8E8M0, 4, 1)}, []string{"m.weight", "FP4"}},
	} {
		t.Run(name, func(t *testing.T) { expectRefusal(t, c.tensors.Write(t, quantized(c.settings)), c.phrases...) })
	}
}

func TestFP8EncodesToTheNearestCode(t *testing.T) {
	const rows, columns = 131, 200
	values := codectest.Normals(1, rows*columns, 0.02)
	for row := range 128 {
		clear(values[row*columns+128:][:columns-128])
	}
	clear(values[130*columns:])
	values[5], values[129*columns+3] = -7, 1e-30
	for encoding, settings := range map[format.FP8]string{{}: blocks128, {PerChannel: true}: compressedFP8("")} {
		config := quantized(settings)
		model := codectest.Open(t, encode(encoding, values, rows, columns).Write(t, config))
		weight, _ := model.Weight("m.weight")
		decoded, scales := codectest.Values(t, model, "m.weight"), slices.Repeat([]float32{1}, len(values))
		must(weight.Packed()).(*quant.FP8).Grid.Apply(0, scales)
		for i, value := range values {
			least := math.Inf(1)
			for code := range byte(127) {
				least = min(least, math.Abs(float64(codectest.E4M3(code)*scales[i])-math.Abs(float64(value))))
			}
			if off := math.Abs(float64(decoded[i] - value)); !(off <= least+1e-6*math.Abs(float64(value))) {
				t.Fatalf("%+v: element %d, %v, became %v, and a code lies within %v", encoding, i, value, decoded[i], least)
			}
		}
		if weight.Parts[0].Data()[5] != 0xFE {
			t.Errorf("%+v: the largest element has code %#x, and not that of -448", encoding, weight.Parts[0].Data()[5])
		}
	}
}
