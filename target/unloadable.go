package target

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

const anyCast = "--to bf16, f16 or f32"

// checkMixedDTypes refuses a 16-bit model that transformers would run partly in F32 under compressed-tensors.
func (c *linearChoice) checkMixedDTypes(source *codec.Model) error {
	if c.origin != fromTable || source.DType == tensor.F32 {
		return nil
	}
	// CTRL casts its positions by assigning to their buffer, which compressed-tensors turns into a copy in place.
	if c.arch.Type == "ctrl" {
		return job.Refuse("compressed-tensors keeps CTRL's positions in F32, which it cannot compute with in %v: "+
			"use --to nf4, or --to fp8 --scales block", source.DType)
	}
	// _keep_in_fp32_modules_strict may match the scales' names.
	if scale := c.weights[0].Name + "_scale"; c.arch.NeedsF32(scale) {
		return job.Refuse("transformers loads %s in F32, which %s cannot compute with: use %s",
			scale, c.arch.Type, anyCast)
	}
	return nil
}

// checkSplitWeights says whether FP8 needs channel scales, or refuses it. A rule of transformers that splits a weight
// fails under FP8, unless the scales are by channel and some quantized layer is named as the weight's first part is.
func (c *linearChoice) checkSplitWeights() (needsChannels bool, err error) {
	if c.origin != fromTable {
		return false, nil
	}
	parts := c.arch.SplitParts()
	for _, part := range parts {
		isNamedAlike := func(w *codec.Weight) bool {
			return strings.HasSuffix(c.locate(w).Paths[0]+codec.WeightSuffix, part)
		}
		if !slices.ContainsFunc(c.weights, isNamedAlike) {
			return false, job.Refuse("a tensor of %s is split or joined into %s as transformers loads it, "+
				"which fails under FP8: use --to nf4", c.arch.Type, part)
		}
	}
	return len(parts) > 0, nil
}

// checkPackedIntegers refuses a model that transformers cannot load from the packed integers of compressed-tensors,
// where a quantized layer has weight_packed in place of weight.
func (c *linearChoice) checkPackedIntegers(source *codec.Model) error {
	if c.origin != fromTable {
		return nil
	}
	if c.arch.InitNeedsWeights() {
		return job.Refuse("transformers cannot build %s from packed integers, because its _init_weights "+
			"reads each layer's weight: use --to fp8 or nf4", c.arch.Type)
	}
	if parts := c.arch.SplitParts(); len(parts) > 0 {
		return job.Refuse("a tensor of %s is split or joined into %s as transformers loads it, "+
			"which fails beside packed integers: use --to nf4", c.arch.Type, parts[0])
	}
	for _, weight := range source.Weights() {
		if strings.HasSuffix(weight.Name, codec.WeightSuffix) && c.locate(weight).IsRegrouped {
			return weight.Refuse("is split or joined as transformers loads it, which fails beside packed integers: " +
				"use --to fp8 or nf4")
		}
	}
	return c.checkMixedDTypes(source)
}
