package target

import (
	"fmt"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
)

// Variant is a more precise format that a target's loaders take for some layers, beside the target's own.
type Variant struct {
	Name   string
	Format codec.Format
	// Bits is the size of a code. GroupSize is how many weights share a scale, or 0 for a whole row.
	Bits, GroupSize int

	// scheme is the variant's entry under "weights" in one of compressed-tensors' config_groups.
	scheme map[string]any
}

// mixer is a Target that has variants.
type mixer interface {
	variants(options job.Encoding, symmetric bool) []Variant
}

// Variants lists those of a target, smallest first, given the Options and Symmetric of a Choice.
// Any layer may also stay dense.
func Variants(options job.Encoding, symmetric bool) []Variant {
	if to, isMixer := targets[options.To].(mixer); isMixer {
		return to.variants(options, symmetric)
	}
	return nil
}

// addVariants gives a choice's config a group for each variant in use. A group that names a layer comes before
// one that names its class. variantOf holds variants' names by weight. It returns the weights that are calibrated.
func (c *linearChoice) addVariants(choice *Choice, variantOf map[string]string) (calibrated map[string]bool) {
	calibrated = map[string]bool{}
	for name := range c.quantized {
		calibrated[name] = true
	}
	for _, variant := range Variants(choice.Options, choice.Symmetric) {
		_, isCalibrated := variant.Format.(codec.Calibrated)
		list := skipList{taken: map[string]bool{}}
		for _, weight := range c.weights {
			if variantOf[weight.Name] == variant.Name {
				calibrated[weight.Name] = isCalibrated
				list.addStored(weight)
				list.add(slices.Concat(c.locate(weight).Paths, c.locate(weight).OtherPaths)...)
			}
		}
		if len(list.paths) > 0 {
			groups := choice.Quantization["config_groups"].(map[string]any)
			groups[fmt.Sprint("group_", len(groups))] = map[string]any{"targets": list.paths, "weights": variant.scheme}
		}
	}
	return calibrated
}
