package plan

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
)

// View returns a source as the plans for a target see it. Casts keep fused experts as they are, but
// loaders take quantized ones only as a matrix for each expert.
func View(source *codec.Model, to string) *codec.Model {
	if _, isCast := castTargets[to]; isCast {
		return source.WithDenseConv1D()
	}
	return source.PerExpert()
}

// checkExperts holds back an output whose packed experts transformers 5 cannot run, until
// --pack-experts asks for it. format names the output, and instead is what would load.
func (c *linearChoice) checkExperts(result *fates, format, instead string) error {
	switch {
	case !c.packsExperts:
		return nil
	case result.encoding.PackExperts:
		result.notes = append(result.notes, "The routed experts are packed for vLLM: transformers 5 cannot run them as "+format+".")
		return nil
	}
	return job.Refuse("transformers 5 cannot run a mixture's experts as %s, and leaving them dense would save little: "+
		"use %s, or add --pack-experts for an output that only vLLM loads", format, instead)
}

// hasDenseExperts reports whether some decoder block has routed experts that are stored apart and stay dense.
func (c *linearChoice) hasDenseExperts(source *codec.Model) bool {
	return slices.ContainsFunc(source.Weights(), func(w *codec.Weight) bool {
		// In a known family, only the layers that are run have a reason.
		isDense := c.reasons[w.Name] != "" || c.isUnknown && len(w.Shape) == 2 && strings.HasSuffix(w.Name, weightSuffix)
		return isDense && strings.HasSuffix(model.FusedModule(w.Name), ".experts")
	})
}

// checkNF4Experts is checkExperts for NF4, in which vLLM reads no skip list for experts and expects all to be packed.
func (c *linearChoice) checkNF4Experts(result *fates) error {
	if c.leavesExpertsDense {
		if c.packsExperts {
			return job.Refuse("nothing loads NF4 in which only some blocks' routed experts stay dense: " +
				"keep them all dense with --skip experts, skip none of them and add --pack-experts, or use --to fp8")
		}
		result.notes = append(result.notes, "vLLM cannot load NF4 with dense experts; transformers can.")
	}
	return c.checkExperts(result, "NF4", "AWQ (--to awq)")
}

// checkDenseExperts holds back dense experts in compressed-tensors' 4-bit layout. transformers 5
// looks only for packed ones there, and runs on random weights in their place.
func (c *linearChoice) checkDenseExperts(result *fates, layout codec.Int4) error {
	switch {
	case layout.Layout != job.LayoutCompressedTensors || !c.leavesExpertsDense:
		return nil
	case result.encoding.PackExperts:
		result.notes = append(result.notes, "Some routed experts stay dense, which only vLLM loads in this layout: transformers 5 puts random weights in their place.")
		return nil
	}
	remedy := "quantize them all, use --to fp8"
	if c.isUnknown {
		remedy = "use --to fp8"
	}
	return job.Refuse("transformers 5 does not load dense experts in the %s layout, and would run on random weights: "+
		"%s, or add --pack-experts for an output that only vLLM loads", layout.Layout, remedy)
}

// suitExperts makes a plan for AWQ one whose experts load, or refuses it.
func (c *linearChoice) suitExperts(result *fates, layout codec.Int4, dense []string) error {
	if err := c.checkDenseExperts(result, layout); err != nil || !c.packsExperts {
		return err
	}
	if layout.Layout == job.LayoutGEMM {
		return c.checkExperts(result, "AWQ GEMM", "--layout "+job.LayoutCompressedTensors)
	}
	for i, entry := range result.entries {
		result.entries[i].Symmetric = c.quantized[entry.Name]
	}
	result.quantization = codec.SymmetricInt4{Int4: layout}.Config(dense)
	result.notes = append(result.notes, "The groups are symmetric, because transformers 5 fails to load experts that have zero points.")
	return nil
}
