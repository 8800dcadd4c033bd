// Package loading checks, from headers and config alone, that transformers and vLLM would find a checkpoint's
// weights and build the modules that fit them. requant's own reader goes by the tensors, so it accepts
// checkpoints that those loaders fill with random weights.
package loading

import (
	"encoding/json"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
)

// Findings are what a check adds to a report.
type Findings struct{ Faults, Notes, NotLoadedBy []string }

// Check says why loaders would not see the model that a candidate's tensors hold.
// A draft's files get their names only when it is published, so those are not checked.
func Check(source, candidate *codec.Model, isDraft bool) Findings {
	if candidate.Checkpoint.Config == nil || candidate.IsSelfContained {
		return Findings{}
	}
	config, fault := parseSettings(candidate.Quantization)
	if fault != "" {
		return Findings{Faults: []string{fault}}
	}
	layers := listLayers(candidate)
	found := checkSkipLists(candidate.Method, config, layers)
	found.Faults = append(found.Faults, storageFault(candidate, config, layers))
	found.Faults = append(found.Faults, FusedExpertsFault(candidate, candidate.Method))
	found.NotLoadedBy = notLoadedBy(source, candidate, layers)
	if IsGPTOSS(candidate) {
		loaders, notes := gptOSSNotLoadedBy(candidate, layers)
		found.NotLoadedBy, found.Notes = loaders, append(found.Notes, notes...)
	}
	if candidate.HasRenamedExperts {
		found.Notes = append(found.Notes, renamedExpertsNote)
	}
	if !isDraft {
		found.Faults = append(found.Faults, fileFault(source, candidate))
	}
	found.Faults = slices.DeleteFunc(found.Faults, func(fault string) bool { return fault == "" })
	return found
}

// settings holds the keys of a quantization_config that decide which modules a loader builds.
type settings struct {
	// bitsandbytes
	LoadIn4Bit   bool     `json:"load_in_4bit"`
	LoadIn8Bit   bool     `json:"load_in_8bit"`
	QuantType    string   `json:"bnb_4bit_quant_type"`
	QuantStorage string   `json:"bnb_4bit_quant_storage"`
	ComputeDType string   `json:"bnb_4bit_compute_dtype"`
	SkipModules  []string `json:"llm_int8_skip_modules"`

	// FP8 and AWQ
	NotConverted     []string `json:"modules_to_not_convert"`
	IgnoredLayers    []string `json:"ignored_layers"`
	BlockSize        []int    `json:"weight_block_size"`
	ActivationScheme string   `json:"activation_scheme"`
	ScaleFormat      string   `json:"scale_fmt"`
	ZeroPoint        *bool    `json:"zero_point"`

	// GPTQ. The order of dynamic's keys matters, and the list of modules may be nested.
	Dynamic        json.RawMessage   `json:"dynamic"`
	ModulesInBlock []json.RawMessage `json:"modules_in_block_to_quantize"`
	QuantizesHead  bool              `json:"lm_head"`
	ActOrder       bool              `json:"desc_act"`

	// auto-round's settings for single modules
	Overrides map[string]struct {
		Bits int `json:"bits"`
	} `json:"extra_config"`

	// compressed-tensors
	Ignore []string         `json:"ignore"`
	Groups map[string]group `json:"config_groups"`
	Format string           `json:"format"`
	Status string           `json:"quantization_status"`
	// Version is that of the compressed-tensors library, if it wrote the config.
	Version any `json:"version"`

	// ModelOpt, flat or in a section
	modelOptSettings
	ModelOpt modelOptSettings `json:"quantization"`
}

type modelOptSettings struct {
	Algorithm string   `json:"quant_algo"`
	Excluded  []string `json:"exclude_modules"`
}

// group is one of compressed-tensors' config_groups.
type group struct {
	Targets []string `json:"targets"`
	Format  string   `json:"format"`
	Weights *scheme  `json:"weights"`
	Inputs  *scheme  `json:"input_activations"`
}

type scheme struct {
	Type      string `json:"type"`
	Bits      int    `json:"num_bits"`
	Strategy  string `json:"strategy"`
	GroupSize int    `json:"group_size"`
	Block     []int  `json:"block_structure"`
	// Dynamic and ActOrder are each a boolean or a word.
	Dynamic  any `json:"dynamic"`
	ActOrder any `json:"actorder"`
}

func (s *scheme) isDynamic() bool { return s.Dynamic != nil && s.Dynamic != false }

// parseSettings gives absent keys the values that transformers does.
func parseSettings(section *checkpoint.Config) (config *settings, fault string) {
	config = &settings{QuantType: "fp4", QuantStorage: "uint8", ComputeDType: "float32"}
	if section == nil {
		return config, ""
	}
	if err := json.Unmarshal(section.Bytes(), config); err != nil {
		return nil, "loaders cannot read the candidate's quantization_config: " + err.Error()
	}
	return config, ""
}
