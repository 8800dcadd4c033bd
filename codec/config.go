package codec

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/tensor"
)

const quantizationKey = "quantization_config"

// QuantizationKeys adds the spelling of the first compressed-tensors releases.
var QuantizationKeys = []string{quantizationKey, "compression_config"}

// weightsFileKey points transformers to weights under another name than the usual one, which outputs have.
const weightsFileKey = "transformers_weights"

// dtypeKeys are the two spellings of a config's dtype, the one that wins first.
var dtypeKeys = []string{"dtype", "torch_dtype"}

var torchDTypes = map[string]tensor.DType{"bfloat16": tensor.BF16, "float16": tensor.F16, "float32": tensor.F32}

// TorchDType returns the dtype that has a name in PyTorch.
func TorchDType(name string) (tensor.DType, bool) {
	dtype, known := torchDTypes[name]
	return dtype, known
}

// TorchName returns PyTorch's name for a dtype.
func TorchName(dtype tensor.DType) string {
	for name, known := range torchDTypes {
		if known == dtype {
			return name
		}
	}
	return ""
}

func modelDType(source *checkpoint.Checkpoint) tensor.DType {
	if source.Config != nil {
		for _, key := range dtypeKeys {
			var name string
			if _, err := source.Config.Get(key, &name); err != nil {
				continue
			}
			if dtype, known := torchDTypes[strings.TrimPrefix(name, "torch.")]; known {
				return dtype
			}
		}
	}
	elements := map[tensor.DType]int{}
	for _, stored := range source.Tensors() {
		if dtype, isFloat := floatDTypes[stored.DType]; isFloat && strings.HasSuffix(stored.Name, "weight") {
			elements[AtMostF32(dtype)] += stored.Elements()
		}
	}
	commonest := tensor.BF16
	for _, dtype := range []tensor.DType{tensor.F16, tensor.F32} {
		if elements[dtype] > elements[commonest] {
			commonest = dtype
		}
	}
	return commonest
}

// OutputConfig returns source's config, changed to describe an output in dtype.
// quantization is its new quantization_config, or nil for a dense output.
func OutputConfig(
	source *checkpoint.Config, dtype tensor.DType, quantization map[string]any,
) (*checkpoint.Config, error) {
	config := source.Clone()
	config.Delete(weightsFileKey)
	// A component of diffusers takes its dtype from its loader, which warns of any key that it does not know.
	_, hasDType := config.Raw("_diffusers_version")
	err := editStorageKeys(config, func(section *checkpoint.Config, key string) error {
		if slices.Contains(QuantizationKeys, key) {
			section.Delete(key)
			return nil
		}
		hasDType = hasDType || section == config
		return section.Set(key, TorchName(dtype))
	})
	if err == nil && !hasDType {
		// Every version of transformers reads this spelling.
		err = config.Set("torch_dtype", TorchName(dtype))
	}
	if err == nil && quantization != nil {
		err = config.Set(quantizationKey, quantization)
	}
	return config, err
}

// WithoutStorageKeys returns a config without the keys that say how its weights are stored.
func WithoutStorageKeys(source *checkpoint.Config) (*checkpoint.Config, error) {
	config := source.Clone()
	if config != nil {
		config.Delete(weightsFileKey)
	}
	return config, editStorageKeys(config, func(section *checkpoint.Config, key string) error {
		section.Delete(key)
		return nil
	})
}

// editStorageKeys visits the dtype and quantization keys of a config and of its
// sub-models' configs, such as text_config.
func editStorageKeys(config *checkpoint.Config, edit func(section *checkpoint.Config, key string) error) error {
	for _, key := range config.Keys() {
		raw, _ := config.Raw(key)
		var err error
		switch {
		case slices.Contains(QuantizationKeys, key) || slices.Contains(dtypeKeys, key):
			err = edit(config, key)
		case strings.HasSuffix(key, "_config") && strings.HasPrefix(string(raw), "{"):
			err = editSection(config, key, raw, edit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func editSection(config *checkpoint.Config, key string, raw []byte, edit func(*checkpoint.Config, string) error) error {
	section, err := checkpoint.ParseConfig(raw)
	if err != nil {
		return err
	}
	if err := editStorageKeys(section, edit); err != nil {
		return err
	}
	return config.Set(key, section)
}
