package format_test

import (
	"bytes"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
)

func roundedNormals(seed, groupSize int) codectest.Int4 {
	return codectest.RoundToInt4(codectest.Normals(seed, 64*128, 0.02), 64, groupSize)
}

// symmetricInt4 has codes that say nothing of the zero point.
func symmetricInt4() codectest.Int4 {
	m := roundedNormals(1, 32)
	m.Zeros, m.Codes = bytes.Repeat([]byte{8}, len(m.Zeros)), bytes.Repeat([]byte{3}, len(m.Codes))
	return m
}

func TestZeroPointsOfTheOtherGPTQFormatAreRefused(t *testing.T) {
	const (
		v1, v2       = `"checkpoint_format": "gptq"`, `"checkpoint_format": "gptq_v2"`
		autoV1, auto = `"packing_format": "auto_round:auto_gptq"`, `"packing_format": "auto_round"`
	)
	for _, c := range []struct {
		method, wrong, right string
		layout               codectest.Int4Layout
	}{
		{"gptq", v1, v2, codectest.GPTQV2}, {"gptq", v2, v1, codectest.GPTQ},
		{"auto-round", autoV1, auto, codectest.GPTQV2}, {"auto-round", auto, autoV1, codectest.GPTQ},
	} {
		for sym, m := range map[string]codectest.Int4{"true": symmetricInt4(), "false": roundedNormals(2, 32)} {
			config := quantized(`{"quant_method": "` + c.method + `", "group_size": 32, "sym": ` + sym + `, ` + c.wrong + `}`)
			parts := c.layout.Store(m, "m")
			expectRefusal(t, parts.Write(t, config), "set "+c.right)
			expectValues(t, codectest.Open(t, parts.Write(t, strings.Replace(config, c.wrong, c.right, 1))), m.Values())
		}
	}
}

func TestModulesWithSettingsOfTheirOwn(t *testing.T) {
	const overrides = `{"+:.*m$": {"group_size": 32, "sym": false}, "whole": {"group_size": -1}, "-:.*dense": {}, "head": {"bits": 16}}}`
	for settings, layout := range map[string]codectest.Int4Layout{
		`"quant_method": "gptq", "dynamic": `:                                                      codectest.GPTQ,
		`"quant_method": "auto-round", "extra_config": `:                                           codectest.GPTQ,
		`"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel", "extra_config": `: codectest.GPTQV2,
		`"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "extra_config": `:  codectest.GEMM,
	} {
		matrices := map[string]codectest.Int4{"m": roundedNormals(1, 32), "usual": roundedNormals(2, 64),
			"whole": roundedNormals(3, 128)}
		parts := tensors{"dense.weight": codectest.Zeros(bf16, 8, 8)}
		for module, m := range matrices {
			maps.Copy(parts, layout.Store(m, module))
		}
		model := codectest.Open(t, parts.Write(t, quantized(`{"group_size": 64, "sym": true, `+settings+overrides)))
		for module, m := range matrices {
			codectest.SameBits(t, codectest.Values(t, model, module+".weight"), m.Values())
		}
		if weight, _ := model.Weight("m.weight"); format.IsSymmetricInt4(weight) {
			t.Errorf("%s: an asymmetric module would lose its zero points", settings)
		}
	}
}

func TestLabelsThatTheTensorsContradict(t *testing.T) {
	inOrder, reordered := roundedNormals(1, 32), shuffled(roundedNormals(1, 32))
	gptq := func(settings string) string { return quantized(`{"quant_method": "gptq", ` + settings + `}`) }

	// The stored index decides, whatever desc_act says, and the stored zero points, whatever sym says.
	parts := codectest.GPTQ.Store(reordered, "m")
	expectValues(t, codectest.Open(t, parts.Write(t, gptq(`"group_size": 32, "desc_act": false, "sym": true`))),
		reordered.Values())
	expectRefusal(t, parts.Write(t, gptq(`"group_size": 64`)), "group sizes")

	parts = codectest.GPTQ.Store(inOrder, "m")
	delete(parts, "m.g_idx")
	expectRefusal(t, parts.Write(t, gptq(`"group_size": 32, "desc_act": true`)), "no shard holds m.g_idx")
	expectValues(t, codectest.Open(t, parts.Write(t, gptq(`"group_size": 32, "desc_act": true, "static_groups": true`))),
		inOrder.Values())
	expectRefusal(t, parts.Write(t, codectest.GEMM.Config("", 32)), "m.scales")

	parts["m.qweight"], parts["m.qzeros"] = codectest.Zeros(safetensors.I32, 32, 64), codectest.Zeros(safetensors.I32, 4, 16)
	expectRefusal(t, parts.Write(t, gptq(`"group_size": 64, "bits": 4`)), "8-bit codes")

	actOrder := strings.Replace(codectest.Packed.Config("", 32), `"type"`, `"actorder": "group", "type"`, 1)
	expectRefusal(t, codectest.Packed.Store(inOrder, "m").Write(t, actOrder), "no shard holds m.weight_g_idx")

	fp8 := tensors{"m.weight": codectest.Zeros(e4m3, 256, 256),
		"m.weight_scale_inv": codectest.Floats(f32, slices.Repeat([]float32{1}, 4), 2, 2)}
	for _, block := range []string{"[64, 64]", "[256, 256]", "[1, 128]"} {
		expectRefusal(t, fp8.Write(t, quantized(`{"quant_method": "fp8", "weight_block_size": `+block+`}`)),
			"does not fit its scale")
	}
}

func TestOnlyBuffersMayBeInfinite(t *testing.T) {
	infinity := codectest.Floats(bf16, []float32{float32(math.Inf(1))})
	for name, want := range map[string]bool{
		"tower.q_proj.input_min": true, "tower.q_proj.output_max": true, "h.0.attn.masked_bias": true, "causal_mask": true,
		"norm.weight": false, "q_proj.bias": false, "mixer.A_log": false, "mask_token": false, "softmax": false,
	} {
		if weight, _ := codectest.Open(t, tensors{name: infinity}.Write(t, "{}")).Weight(name); weight.MayBeInfinite() != want {
			t.Errorf("%s: got %v", name, !want)
		}
	}
}
