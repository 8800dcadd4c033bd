package format

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/job"
	files "github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// quantization is what decoding needs from a source's description of how it was quantized.
type quantization struct {
	Method string
	// Blocks are the FP8 block sizes that the config names.
	Blocks [][]int
	Int4   int4Settings
	// finders look for the formats that only this config makes possible.
	finders []finder
	// section is the description itself, and dtype the type that the model computes in.
	section *checkpoint.Config
	dtype   tensor.DType
}

// quantizationConfig holds the keys of every producer that requant reads.
type quantizationConfig struct {
	WeightBlockSize []int  `json:"weight_block_size"`
	Format          string `json:"format"`

	// ModelOpt, flat or in a section.
	modelOptConfig
	ModelOpt modelOptConfig `json:"quantization"`

	// AWQ and GPTQ, with the spellings of the first AWQ releases.
	Bits             float64 `json:"bits"`
	OldBits          float64 `json:"w_bit"`
	GroupSize        int     `json:"group_size"`
	OldGroupSize     int     `json:"q_group_size"`
	Version          any     `json:"version"`
	CheckpointFormat string  `json:"checkpoint_format"`
	Symmetric        bool    `json:"sym"`
	IsMarlin         bool    `json:"is_marlin_format"`
	ActOrder         bool    `json:"desc_act"`
	StaticGroups     bool    `json:"static_groups"`

	// GPTQModel's settings for single modules, by pattern.
	Dynamic map[string]moduleOverride `json:"dynamic"`

	// auto-round.
	PackingFormat string                    `json:"packing_format"`
	DataType      string                    `json:"data_type"`
	ExtraConfig   map[string]moduleOverride `json:"extra_config"`
	Rotation      map[string]any            `json:"rotation_config"`
	SpinQuant     map[string]any            `json:"spinquant_config"`

	// compressed-tensors.
	Groups map[string]struct {
		Weights *compressedWeights `json:"weights"`
	} `json:"config_groups"`
	Transforms map[string]any `json:"transform_config"`
	Sparsity   struct {
		Format string `json:"format"`
	} `json:"sparsity_config"`
}

type modelOptConfig struct {
	Algorithm string `json:"quant_algo"`
	Layers    map[string]struct {
		Algorithm string `json:"quant_algo"`
	} `json:"quantized_layers"`
}

// sideFile is where a tool describes its quantization if config.json does not.
type sideFile struct{ name, method string }

var sideFiles = []sideFile{
	{"hf_quant_config.json", "modelopt"}, {"quantize_config.json", "gptq"}, {"quant_config.json", "awq"},
}

// IsSettingsFile reports whether a file of a model folder is one in which a tool describes its quantization.
func IsSettingsFile(path string) bool {
	isNamed := func(file sideFile) bool { return file.name == path }
	return path == "quantization_config.json" || slices.ContainsFunc(sideFiles, isNamed)
}

// readers interpret a config by its quant_method. Each returns the name of a variant that requant cannot read, or "".
var readers = map[string]func(quantizationConfig, *quantization) (unknown string){
	"fp8": readFP8, "fbgemm_fp8": readFP8, "mxfp8": readMXFP8, "modelopt": readModelOpt,
	"compressed-tensors": readCompressedTensors, "awq": readAWQ, "gptq": readGPTQ, "auto-round": readAutoRound,
	NameMXFP4:      readMXFP4,
	"bitsandbytes": func(quantizationConfig, *quantization) string { return "" }, // each weight has its own state
}

func readQuantization(model *codec.Model) (quantization, error) {
	section, from, err := findDescription(model)
	settings := quantization{Method: from.method, section: section, dtype: model.DType}
	if section == nil || err != nil {
		return settings, err
	}
	path := files.Join(model.Checkpoint.Dir, from.name)
	if _, err := section.Get("quant_method", &settings.Method); err != nil {
		return settings, job.Refuse("%s: %v", path, err)
	}
	if _, isModelOpt := section.Raw("quant_algo"); isModelOpt && settings.Method == "" {
		settings.Method = "modelopt"
	}
	settings.Method = strings.ToLower(settings.Method)
	unknown := cmp.Or(settings.Method, "a quantization_config that names no quant_method")
	if read := readers[settings.Method]; read != nil {
		var config quantizationConfig
		if err := json.Unmarshal(section.Bytes(), &config); err != nil {
			return settings, job.Refuse("%s: the settings of %s are not understood: %v", path, settings.Method, err)
		}
		unknown = read(config, &settings)
	}
	if unknown != "" {
		return settings, job.Refuse("%s: the model is quantized with %s, which requant cannot read; it reads FP8, NF4, "+
			"gpt-oss's MXFP4, 4-bit AWQ, GPTQ and auto-round, "+
			"and packed integers of compressed-tensors (4 bits, or 8 if symmetric)", path, unknown)
	}
	return settings, nil
}

// findDescription returns nil for a source that says nothing of quantization.
func findDescription(model *codec.Model) (*checkpoint.Config, sideFile, error) {
	source := model.Checkpoint
	for _, config := range []*checkpoint.Config{source.Config, model.TextConfig()} {
		for _, key := range codec.QuantizationKeys {
			if raw, found := config.Raw(key); found && string(raw) != "null" {
				section, err := checkpoint.ParseConfig(raw)
				if err != nil {
					err = job.Refuse("%s: %s: %v", files.Join(source.Dir, checkpoint.ConfigName), key, err)
				}
				return section, sideFile{name: checkpoint.ConfigName}, err
			}
		}
	}
	for _, file := range sideFiles {
		if section, err := source.ReadObject(file.name); section != nil || err != nil {
			return section, file, err
		}
	}
	return nil, sideFile{}, nil
}

func readFP8(config quantizationConfig, settings *quantization) string {
	if config.WeightBlockSize != nil {
		settings.Blocks = [][]int{config.WeightBlockSize}
	}
	return ""
}

func readMXFP8(_ quantizationConfig, settings *quantization) string {
	settings.Blocks = append(settings.Blocks, []int{1, 32})
	return ""
}

func readModelOpt(config quantizationConfig, settings *quantization) string {
	algorithms := map[string]bool{}
	for _, section := range []modelOptConfig{config.modelOptConfig, config.ModelOpt} {
		algorithms[strings.ToUpper(section.Algorithm)] = true
		for _, layer := range section.Layers {
			algorithms[strings.ToUpper(layer.Algorithm)] = true
		}
	}
	for _, algorithm := range slices.Sorted(maps.Keys(algorithms)) {
		switch algorithm {
		case "", "MIXED_PRECISION", "FP8", "FP8_PER_CHANNEL_PER_TOKEN":
		case "FP8_PB_WO":
			settings.Blocks = append(settings.Blocks, []int{FP8Block, FP8Block})
		case "MXFP8":
			readMXFP8(config, settings)
		default:
			return "modelopt " + algorithm
		}
	}
	return ""
}

// readTransposed reads what AWQ and GPTQ configs share, with the defaults that transformers gives them.
func readTransposed(config quantizationConfig, settings *quantization) string {
	settings.Int4.codesSuffix = transposedCodes
	settings.Int4.groupSizes = []int{cmp.Or(config.GroupSize, config.OldGroupSize, 128)}
	if bits := cmp.Or(config.Bits, config.OldBits, 4); bits != 4 {
		return fmt.Sprintf("%g-bit %s", bits, settings.Method)
	}
	return ""
}

func readAWQ(config quantizationConfig, settings *quantization) string {
	version, _ := config.Version.(string)
	if layout := strings.ToLower(cmp.Or(version, config.CheckpointFormat, config.Format, "gemm")); layout != "gemm" {
		return "awq in the " + layout + " layout"
	}
	settings.Int4.find = findGEMM
	return readTransposed(config, settings)
}
