package target

import (
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

const anyCast = "--to bf16, f16 or f32"

// checkScaleDType refuses a model in which transformers would load the scales of compressed-tensors in F32, because
// _keep_in_fp32_modules_strict matches their names. Its layers would then be F32, and its activations not.
func (c *linearChoice) checkScaleDType(source *codec.Model) error {
	if c.origin != fromTable || source.DType == tensor.F32 {
		return nil
	}
	if scale := c.weights[0].Name + "_scale"; c.arch.NeedsF32(scale) {
		return job.Refuse("transformers loads %s in F32, which %s cannot compute with: use %s",
			scale, c.arch.Type, anyCast)
	}
	return nil
}

// checkRegroupedExperts refuses FP8 of a model whose experts transformers sorts into several modules on loading.
func (c *linearChoice) checkRegroupedExperts(source *codec.Model) error {
	if c.origin != fromTable {
		return nil
	}
	for _, weight := range source.Weights() {
		if location := c.locate(weight); isMatrix(weight) && location.IsRegrouped && location.Kind.IsExperts() {
			return weight.Refuse("is split or joined as transformers loads it, which fails under FP8: use --to nf4")
		}
	}
	return nil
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
	for _, weight := range source.Weights() {
		if strings.HasSuffix(weight.Name, codec.WeightSuffix) && c.locate(weight).IsRegrouped {
			return weight.Refuse("is split or joined as transformers loads it, which fails beside packed integers: " +
				"use --to fp8 or nf4")
		}
	}
	return c.checkScaleDType(source)
}
