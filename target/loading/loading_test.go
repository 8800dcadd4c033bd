package loading_test

import (
	"cmp"
	"maps"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/target/loading"
)

const (
	side = 32
	// The layers of the model under test. The first two are quantized.
	up, down  = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
	denseDown = "model.layers.1.mlp.down_proj"

	gemma  = `"model_type": "gemma", "architectures": ["GemmaForCausalLM"], "num_hidden_layers": 2`
	qwenVL = `"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"], "vision_config": {}`
	// transformers may give the modules of this one any names.
	otherVL = `"model_type": "other_vl", "architectures": ["OtherForConditionalGeneration"], "vision_config": {}`
)

// storage gives the tensors of a quantized module.
type storage func(module string) codectest.Tensors

func fp8(scaleName string, scaleShape ...int) storage {
	return func(module string) codectest.Tensors {
		return codectest.Tensors{
			module + ".weight":       codectest.Zeros(safetensors.F8E4M3, side, side),
			module + "." + scaleName: codectest.Zeros(safetensors.F32, scaleShape...),
		}
	}
}

func int4(layout codectest.Int4Layout, inOrder bool) storage {
	return func(module string) codectest.Tensors {
		matrix := codectest.RoundToInt4(codectest.Normals(1, side*side, 1), side, side/2)
		if !inOrder {
			matrix.Group[0], matrix.Group[side-1] = 1, 0
		}
		return layout.Store(matrix, module)
	}
}

func nf4(module string) codectest.Tensors {
	state := `{"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [32, 32]}`
	return codectest.Tensors{
		module + ".weight":           codectest.Zeros(safetensors.U8, side*side/2, 1),
		module + ".weight.absmax":    codectest.Zeros(safetensors.F32, side*side/64),
		module + ".weight.quant_map": codectest.Zeros(safetensors.F32, 16),
		module + ".weight.quant_state.bitsandbytes__nf4": {DType: safetensors.U8, Shape: []int{len(state)},
			Data: []byte(state)},
	}
}

func dense(modules ...string) codectest.Tensors {
	tensors := codectest.Tensors{}
	for _, module := range modules {
		tensors[module+".weight"] = codectest.Zeros(safetensors.F32, side, side)
	}
	return tensors
}

// format is a way to store weights, with a quantization_config that is true of it.
type format struct {
	store  storage
	config string
}

func groups(targets, weights string) string {
	return `"config_groups": {"a": {"targets": [` + targets + `], "weights": {` + weights + `}}}`
}

const (
	listed    = `["lm_head", "` + denseDown + `"]`
	byGroup   = `"type": "int", "num_bits": 4, "symmetric": false, "strategy": "group", "group_size": 16`
	byChannel = `"type": "float", "num_bits": 8, "strategy": "channel"`
	anyScheme = `"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ` + listed
)

var (
	bnb = format{nf4, `"quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_quant_type": "nf4",
		"llm_int8_skip_modules": ` + listed}
	block = format{fp8("weight_scale_inv", 2, 2), `"quant_method": "fp8", "weight_block_size": [16, 16],
		"modules_to_not_convert": ` + listed + `, "ignored_layers": ` + listed}
	channel = format{fp8("weight_scale", side, 1),
		anyScheme + `, "format": "float-quantized", ` + groups(`"Linear"`, byChannel)}
	packed = format{int4(codectest.Packed, true), anyScheme + `, "format": "pack-quantized", ` + groups(`"Linear"`, byGroup)}
	gemm   = format{int4(codectest.GEMM, true),
		`"quant_method": "awq", "group_size": 16, "modules_to_not_convert": ` + listed}
	gptq = format{int4(codectest.GPTQ, true),
		`"quant_method": "gptq", "group_size": 16, "dynamic": {"-:.*\\.1\\.mlp": {}}`}
	nvidia = format{fp8("weight_scale", side, 1), `"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN",
		"ignore": ["lm_head", "model.layers.1*"]`}
)

// with overrides keys of the config, or, given a storage, the tensors.
func (f format) with(keys string) format     { return format{f.store, f.config + ", " + keys} }
func (f format) stored(store storage) format { return format{store, f.config} }

type candidate struct {
	format format
	// fault is part of the one fault that is expected, or empty if none is.
	fault string
	// architecture and more change the model from a dense Gemma.
	architecture string
	more         codectest.Tensors
}

func (c candidate) open(t *testing.T) *codec.Model {
	t.Helper()
	tensors := dense("model.embed_tokens", denseDown)
	for _, more := range []codectest.Tensors{c.format.store(up), c.format.store(down), c.more} {
		maps.Copy(tensors, more)
	}
	config := `{` + cmp.Or(c.architecture, gemma) + `, "quantization_config": {` + c.format.config + `}}`
	return codectest.Open(t, tensors.Write(t, config))
}

func (c candidate) check(t *testing.T) {
	t.Helper()
	model := c.open(t)
	expectFault(t, model, model, c.fault)
}

func expectFault(t *testing.T, source, candidate *codec.Model, want string) {
	t.Helper()
	faults := loading.Check(source, candidate, false).Faults
	if (len(faults) == 0) != (want == "") || !strings.Contains(strings.Join(faults, "\n"), want) {
		t.Errorf("got %q, want %q", faults, want)
	}
}

func checkAll(t *testing.T, candidates map[string]candidate) {
	for name, c := range candidates {
		t.Run(name, c.check)
	}
}

func TestSkipLists(t *testing.T) {
	const skipped, unlisted = down + " is quantized", denseDown + " is dense"
	lists := map[string]format{
		"llm_int8_skip_modules": bnb, "modules_to_not_convert": block, "ignored_layers": block, "ignore": packed,
	}
	for key, format := range lists {
		t.Run(key, func(t *testing.T) {
			checkAll(t, map[string]candidate{
				"true": {format: format},
				"with a packed layer": {format: format.with(`"` + key + `": ["lm_head", "` + denseDown + `", "` + down + `"]`),
					fault: skipped},
				"without a dense one":  {format: format.with(`"` + key + `": ["lm_head"]`), fault: unlisted},
				"a string, not a list": {format: format.with(`"` + key + `": "lm_head"`), fault: "cannot read"},
			})
		})
	}
	checkAll(t, map[string]candidate{
		"a tied head is a linear layer": {format: bnb.with(`"llm_int8_skip_modules": ["` + denseDown + `"]`),
			fault: "lm_head is dense"},
		"no list leaves the head dense": {format: bnb.with(`"llm_int8_skip_modules": null`), more: nf4("lm_head"),
			fault: "lm_head is quantized"},
		"a parent": {format: bnb.with(`"llm_int8_skip_modules": ["lm_head", "model.layers.1"]`)},
		"a suffix": {format: bnb.with(`"llm_int8_skip_modules": ["lm_head", "down_proj"]`),
			fault: skipped},
		"part of a name": {format: bnb.with(`"llm_int8_skip_modules": ["lm_head", "model.layers.1", "model.layers.0.mlp.up"]`)},
		"an expression":  {format: bnb.with(`"llm_int8_skip_modules": ["lm_head", ".*\\.1\\.mlp"]`)},
		"a glob": {format: bnb.with(`"llm_int8_skip_modules": ["*.1.mlp"]`),
			fault: "regular expression"},
		"a component in vLLM": {format: bnb.with(`"llm_int8_skip_modules": ["lm_head", "model.layers.1", "mlp"]`),
			fault: "vLLM"},
		"vLLM's fused name": {format: block.with(`"ignored_layers": ["` + denseDown +
			`", "model.layers.0.mlp.gate_up_proj"]`), fault: up},

		"ignore takes no parent": {format: packed.with(`"ignore": ["lm_head", "model.layers.1"]`), fault: unlisted},
		"ignore by expression":   {format: packed.with(`"ignore": ["re:.*head", "re:.*\\.1\\."]`)},
		"too wide an expression": {format: packed.with(`"ignore": ["lm_head", "re:.*down"]`), fault: skipped},
		"ignore by class":        {format: packed.with(`"ignore": ["Linear"]`), fault: "is quantized"},
		"targets by expression":  {format: packed.with(`"ignore": [], ` + groups(`"re:.*\\.0\\..*proj"`, byGroup))},
		"targets that miss one":  {format: packed.with(groups(`"re:.*up_proj"`, byGroup)), fault: skipped},
		"targets of another class": {format: packed.with(groups(`"Linear", "Embedding"`, byGroup)),
			fault: "embed_tokens is dense"},

		"AWQ":              {format: gemm},
		"AWQ by substring": {format: gemm.with(`"modules_to_not_convert": ["layers.1."]`)},
		"AWQ with no list": {format: gemm.with(`"modules_to_not_convert": null`), fault: unlisted},
		"AWQ's gate and up": {format: gemm.with(`"modules_to_not_convert": ["layers.1.", "mlp.gate"]`),
			fault: up + " is quantized"},
		"GPTQ":               {format: gptq},
		"GPTQ with no list":  {format: gptq.with(`"dynamic": null`), fault: unlisted},
		"GPTQ skips it":      {format: gptq.with(`"dynamic": {"-:.*down": {}}`), fault: skipped},
		"GPTQ's first match": {format: gptq.with(`"dynamic": {"+:.*\\.0\\.": {}, "-:.*down": {}}`)},
		"GPTQ's modules":     {format: gptq.with(`"modules_in_block_to_quantize": [["mlp.up_proj"]]`), fault: skipped},
		"GPTQ's head":        {format: gptq, more: gptq.store("lm_head"), fault: "lm_head is quantized"},
		"ModelOpt":           {format: nvidia},
		"ModelOpt skips it":  {format: nvidia.with(`"ignore": ["*down_proj"]`), fault: skipped},
		"ModelOpt omits it":  {format: nvidia.with(`"ignore": ["lm_head"]`), fault: unlisted},
	})
}

func TestModulesThatAreNotStoredUnderTheirPaths(t *testing.T) {
	ignoring := func(tower string) format {
		return channel.with(`"ignore": ["lm_head", "re:.*layers\\.1\\.", "` + tower + `"]`)
	}
	tower := dense("visual.blocks.0.attn.qkv")
	experts := codectest.Tensors{"model.layers.0.mlp.experts.down_proj": codectest.Zeros(safetensors.F32, 2, side, side)}
	const withExperts = `["lm_head", "` + denseDown + `", "model.layers.0.mlp.experts"]`
	checkAll(t, map[string]candidate{
		"a tower by transformers' path": {format: ignoring("model.visual.blocks.0.attn.qkv"), architecture: qwenVL,
			more: tower},
		"a tower by its stored path": {format: ignoring("visual.blocks.0.attn.qkv"), architecture: qwenVL, more: tower,
			fault: "its module, model.visual.blocks.0.attn.qkv"},
		"a tower as llm-compressor lists it": {format: ignoring("visual.blocks.0.attn.qkv").with(`"version": "0.20.1"`),
			architecture: qwenVL, more: tower},
		"a tower by a path that may be its own": {format: ignoring("model.eyes.0.qkv"), architecture: otherVL, more: tower},
		"a tower by no path": {format: ignoring("lm_head"), architecture: otherVL, more: tower,
			fault: "qkv is dense"},
		"a layer that only the table knows": {format: bnb, architecture: `"model_type": "mamba"`,
			more: dense("backbone.layers.0.mixer.in_proj"), fault: "in_proj is dense"},
		"dense experts in FP8": {format: block, more: experts, fault: "model.layers.0.mlp.experts"},
		"dense experts that are listed": {more: experts,
			format: block.with(`"modules_to_not_convert": ` + withExperts + `, "ignored_layers": ` + withExperts)},
		"dense experts in NF4":   {format: bnb, more: dense("model.layers.0.mlp.experts.0.up_proj")},
		"a router":               {format: bnb, more: dense("model.layers.0.mlp.gate")},
		"multi-token prediction": {format: block, more: dense("model.layers.2.mlp.down_proj", "mtp.layers.0.mlp.up_proj")},
	})
}

func TestSettingsAndNamesMustFitTheTensors(t *testing.T) {
	static := `"config_groups": {"a": {"targets": ["Linear"], "weights": {` + byChannel +
		`}, "input_activations": {"dynamic": false}}}`
	shuffled := gptq.stored(int4(codectest.GPTQ, false))
	checkAll(t, map[string]candidate{
		"fp4":                   {format: bnb.with(`"bnb_4bit_quant_type": "fp4"`), fault: "bnb_4bit_quant_type"},
		"8 bits":                {format: bnb.with(`"load_in_8bit": true`), fault: "load_in_8bit"},
		"no bits":               {format: bnb.with(`"load_in_4bit": false`), fault: "load_in_4bit"},
		"another storage":       {format: bnb.with(`"bnb_4bit_quant_storage": "bfloat16"`), fault: "bnb_4bit_quant_storage"},
		"computing in integers": {format: bnb.with(`"bnb_4bit_compute_dtype": "int8"`), fault: "bnb_4bit_compute_dtype"},
		"FP8 as bitsandbytes":   {format: bnb.stored(channel.store), fault: "would drop its scale"},

		"a block's scale by another name": {format: block.stored(fp8("weight_scale", 2, 2)),
			fault: "look for weight_scale_inv"},
		"channels as blocks":   {format: block.stored(fp8("weight_scale_inv", side, 1)), fault: "weight_block_size"},
		"static with no scale": {format: block.with(`"activation_scheme": "static"`), fault: "input_scale"},

		"channels": {format: channel},
		"a channel's scale by another name": {format: channel.stored(fp8("weight_scale_inv", side, 1)),
			fault: "look for weight_scale"},
		"one scale as channels":       {format: channel.stored(fp8("weight_scale", 1)), fault: `strategy "channel"`},
		"static inputs with no scale": {format: channel.with(static), fault: "input_scale"},
		"FP8 as integers":             {format: packed.stored(channel.store), fault: "int4"},
		"another format":              {format: packed.with(`"format": "int-quantized"`), fault: "int-quantized"},
		"not compressed": {format: packed.with(`"quantization_status": "initialized"`),
			fault: "quantization_status"},
		"groups as channels": {format: packed.with(groups(`"Linear"`, byGroup+`, "strategy": "channel"`)),
			fault: "groups of 16"},
		"an order that is not told": {format: packed.stored(int4(codectest.Packed, false)), fault: "actorder"},

		"no zero points":   {format: gemm.with(`"zero_point": false`), fault: "zero_point"},
		"activation order": {format: shuffled.with(`"desc_act": true`)},
		"no desc_act":      {format: shuffled, fault: "desc_act"},
	})
}

func TestWeightFiles(t *testing.T) {
	open := func(keys string, names ...string) *codec.Model {
		files := map[string][]byte{"config.json": []byte(`{` + gemma + keys + `}`)}
		for i, name := range names {
			files[name] = dense([]string{up, down}[i]).File(t)
		}
		return codectest.Open(t, codectest.Folder(t, files))
	}
	const named = `, "transformers_weights": "weights.safetensors"`
	usual, lone := open("", "model.safetensors"), open("", "weights.safetensors")
	expectFault(t, usual, lone, "weights.safetensors")
	expectFault(t, usual, open("", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"), "index.json")
	expectFault(t, usual, open(named, "model.safetensors"), "transformers_weights")
	expectFault(t, usual, open(named, "weights.safetensors"), "")
	const component = `, "_class_name": "AutoencoderKL"`
	diffusers := open(component, "diffusion_pytorch_model.safetensors")
	expectFault(t, diffusers, diffusers, "")
	expectFault(t, diffusers, open(component, "model.safetensors"), "diffusers")
	expectFault(t, lone, lone, "") // transformers does not load the source either
}

func TestLoadersThatCannotRunACandidateAreNamed(t *testing.T) {
	const expert = "model.layers.0.mlp.experts.0.up_proj"
	const mixtral, mixtralExpert = `"model_type": "mixtral"`, "model.layers.0.block_sparse_moe.experts.0."
	for name, test := range map[string]candidate{
		"NF4":                      {format: bnb},
		"dense experts in NF4":     {format: bnb, more: dense(expert), fault: "vLLM"},
		"NF4 experts":              {format: bnb, more: nf4(expert), fault: "transformers"},
		"GEMM experts":             {format: gemm, more: gemm.store(expert), fault: "transformers"},
		"dense experts in 4 bits":  {format: packed, more: dense(expert), fault: "transformers"},
		"experts with zero points": {format: packed, more: packed.store(expert), fault: "transformers"},
		"dense experts in FP8":     {format: channel, more: dense(expert)},
		"Mixtral":                  {format: channel, architecture: mixtral, more: channel.store(mixtralExpert + "w3")},
		"Mixtral with llm-compressor's": {format: channel, architecture: mixtral,
			more: channel.store(mixtralExpert + "up_proj"), fault: "transformers"},
	} {
		model := test.open(t)
		found := loading.Check(model, model, false)
		if got := strings.Join(found.NotLoadedBy, ", "); got != test.fault {
			t.Errorf("%s: not loaded by %q, want %q", name, got, test.fault)
		}
	}
}
