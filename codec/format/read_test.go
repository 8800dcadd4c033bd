package format_test

import (
	"context"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

func TestUnknownQuantizationsAreRefusedByName(t *testing.T) {
	dense := tensors{"m.weight": codectest.Zeros(bf16, 2, 2)}
	for settings, name := range map[string]string{
		`{"quant_method": "hqq", "bits": "many"}`:                                                                     "hqq",
		`{"quant_method": "quark"}`:                                                                                   "quark",
		`{"bits": 4, "group_size": 64}`:                                                                               "names no quant_method",
		`{"quant_method": "gptq", "bits": 3}`:                                                                         "3-bit gptq",
		`{"quant_method": "gptq", "checkpoint_format": "marlin"}`:                                                     "marlin",
		`{"quant_method": "awq", "version": "gemv"}`:                                                                  "gemv",
		`{"quant_method": "modelopt", "quant_algo": "NVFP4"}`:                                                         "NVFP4",
		`{"quant_algo": "MIXED_PRECISION", "quantized_layers": {"m": {"quant_algo": "W4A8_AWQ"}}}`:                    "W4A8_AWQ",
		`{"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}}}}`: "int8",
		`{"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}`:                           "transforms",
		`{"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}`:                  "sparse-24-bitmask",
		`{"quant_method": "fp8", "weight_block_size": 128}`:                                                           "weight_block_size",
		`[]`: "quantization_config",
	} {
		expectRefusal(t, dense.Write(t, quantized(settings)), "config.json", name)
		expectRefusal(t, dense.Write(t, `{"text_config": `+quantized(settings)+`}`), name)
	}
	const u8 = safetensors.U8
	for name, parts := range map[string]tensors{
		"NVFP4": {"m.weight": codectest.Zeros(u8, 2, 8), "m.weight_scale": codectest.Zeros(e4m3, 2, 1),
			"m.weight_scale_2": codectest.Zeros(f32)},
		"MXFP4": {"e.down_proj_blocks": codectest.Zeros(u8, 1, 2, 1, 16),
			"e.down_proj_scales": codectest.Zeros(u8, 1, 2, 1)},
		"bitsandbytes int8": {"m.weight": codectest.Zeros(safetensors.I8, 2, 2), "m.SCB": codectest.Zeros(f32, 2)},
		"bitsandbytes FP4": {"m.weight": codectest.Zeros(u8, 2, 1),
			"m.weight.quant_state.bitsandbytes__fp4": codectest.Zeros(u8, 9)},
		"no quantization_config": codectest.GEMM.Store(sampleInt4(8, 32, 32), "m"),
		"matrix of U32":          {"m.weight": codectest.Zeros(safetensors.U32, 2, 2), "m.scales": codectest.Zeros(f32, 2, 1)},
	} {
		expectRefusal(t, parts.Write(t, "{}"), name)
	}
}

func TestOutputConfigChangesOnlyHowWeightsAreStored(t *testing.T) {
	source := must(checkpoint.ParseConfig([]byte(`{"a": Infinity, "dtype": "float32", "compression_config": {},
		"text_config": {"torch_dtype": "float32", "quantization_config": {}, "b": 1}, "quantization_config": {"quant_method": "fp8"}}`)))
	got := strings.Join(strings.Fields(string(must(codec.OutputConfig(source, tensor.BF16, nil)).Bytes())), "")
	if want := `{"a":Infinity,"dtype":"bfloat16","text_config":{"torch_dtype":"bfloat16","b":1}}`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestModelDType(t *testing.T) {
	parts := tensors{"a.weight": codectest.Zeros(safetensors.F16, 4, 4), "b.weight": codectest.Zeros(f32, 4)}
	for config, want := range map[string]tensor.DType{
		`{}`: tensor.F16, `{"torch_dtype": "torch.float32"}`: tensor.F32,
		`{"dtype": "bfloat16", "torch_dtype": "float32"}`: tensor.BF16,
	} {
		if got := codectest.Open(t, parts.Write(t, config)).DType; got != want {
			t.Errorf("%s: got %v, want %v", config, got, want)
		}
	}
}

func TestMistralNativeNames(t *testing.T) {
	const params = `{"dim": 2, "n_heads": 2, "head_dim": 4, "quantization": {"qformat_weight": "fp8_e4m3"}`
	rows := []float32{0, 1, 2, 3, 4, 5, 6, 7}
	files := map[string][]byte{"params.json": []byte(params + "}"), "consolidated.safetensors": tensors{
		"tok_embeddings.weight":        codectest.Floats(bf16, rows, 4, 2),
		"layers.0.attention.wq.weight": codectest.Floats(bf16, rows, 8, 1),
		"layers.0.attention.wv.weight": codectest.Floats(bf16, rows, 8, 1),
		// 1, 2, 4, 8
		"layers.0.attention.wk.weight":        {DType: e4m3, Shape: []int{4, 1}, Data: []byte{0x38, 0x40, 0x48, 0x50}},
		"layers.0.attention.wk.qscale_weight": codectest.Floats(f32, []float32{1, 10, 100, 1000}, 4),
	}.File(t)}
	model := codectest.Open(t, codectest.Folder(t, files))
	for module, want := range map[string][]float32{"q": {0, 2, 1, 3, 4, 6, 5, 7}, "k": {1, 400, 20, 8000}, "v": rows} {
		codectest.SameBits(t, codectest.Values(t, model, "model.layers.0.self_attn."+module+"_proj.weight"), want)
	}
	if heads, _ := model.Checkpoint.Config.Raw("num_attention_heads"); string(heads) != "2" ||
		!reader.DescribesQuantization(model, "params.json") {
		t.Errorf("the config is %s", model.Checkpoint.Config.Bytes())
	}

	files["params.json"] = []byte(params + `, "yarn": {"factor": 4}}`)
	model = codectest.Open(t, codectest.Folder(t, files))
	codectest.SameBits(t, codectest.Values(t, model, "layers.0.attention.wq.weight"), rows)
}

// FuzzOpen changes a config, an NF4 state and tensors' dtypes and shapes, keeping the container sound.
// Whatever opens must decode.
func FuzzOpen(f *testing.F) {
	m := shuffled(sampleInt4(8, 64, 32))
	nf4 := encode(format.NF4{DoubleQuant: true}, codectest.Normals(1, 128, 1), 2, 64)
	scale, _ := powersOfTwo(f32, 2, 1)
	bases := []tensors{
		nf4, {"m.weight": fp8Codes(130, 4), "m.weight_scale_inv": scale},
		codectest.GEMM.Store(m, "m"), codectest.GPTQ.Store(m, "m"), codectest.Packed.Store(m, "m"),
	}
	for base, config := range []string{"{}", quantized(blocks128), codectest.GEMM.Config("", 32),
		codectest.GPTQ.Config("", 32), codectest.Packed.Config("", 32)} {
		for edit := range 8 {
			f.Add(uint8(base), config, nf4[nf4State].Data, []byte{byte(edit), byte(edit * 5), 1, byte(edit), 2}[:edit%6])
		}
	}
	dtypes := []safetensors.DType{f32, bf16, e4m3, safetensors.U8, safetensors.I8, safetensors.I32, safetensors.I64,
		safetensors.F8E8M0, safetensors.F64}
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, base uint8, config string, state, edit []byte) {
		parts := maps.Clone(bases[int(base)%len(bases)])
		if _, isNF4 := parts[nf4State]; isNF4 {
			parts[nf4State] = text(state)
		}
		if names := slices.Sorted(maps.Keys(parts)); len(edit) >= 2 {
			var shape []int
			for axis, length := range edit[2:min(len(edit), 6)] {
				shape = append(shape, int(length)>>(2*axis))
			}
			name, part := names[int(edit[0])%len(names)], codectest.Zeros(dtypes[int(edit[1])%len(dtypes)], shape...)
			copy(part.Data, parts[name].Data)
			parts[name] = part
		}
		for name, data := range map[string][]byte{"config.json": []byte(config), "model.safetensors": parts.File(t)} {
			if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
				t.Fatal(err)
			}
		}
		if err := decodeEverything(dir); err != nil && !job.IsRefusal(err) {
			t.Fatalf("%v is not a refusal", err)
		}
	})
}

func decodeEverything(dir string) error {
	model, err := reader.OpenPath(context.Background(), storage.Any{}, dir)
	if err != nil {
		return err
	}
	defer model.Close()
	for _, weight := range model.Weights() {
		weight.Span(0, weight.Elements())
		decoder, err := weight.Decoder()
		if err != nil {
			return err
		}
		values := make([]float32, weight.Elements())
		decoder.Decode(quant.Fast, values, 0)
		decoder.Check(quant.Fast, slices.Clone(values), values, 0)
	}
	_, err = json.Marshal(model.Formats())
	return err
}
