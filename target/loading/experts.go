package loading

import (
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/architecture"
)

// FusedExpertsFault says why transformers would not find a model's experts under a quant_method, or gives "".
// For two methods it replaces Llama 4's experts by one MLP each, whether or not they are in the skip list.
func FusedExpertsFault(m *codec.Model, method string) string {
	if method != "bitsandbytes" && method != "compressed-tensors" {
		return ""
	}
	stacks := slices.DeleteFunc(slices.Clone(m.Weights()), func(w *codec.Weight) bool { return len(w.Shape) != 3 })
	if len(stacks) == 0 {
		return ""
	}
	arch := architecture.Of(m.Checkpoint.Config)
	isReplaced := func(w *codec.Weight) bool { return arch.Locate(w.Name).Kind == architecture.ReplacedExperts }
	if arch == nil || !slices.ContainsFunc(stacks, isReplaced) {
		return ""
	}
	return fmt.Sprintf("with %s, transformers does not load the fused experts of %s, and would run on random weights",
		method, arch.Type)
}

// NeedsFusedExperts reports whether transformers has no rule to stack a family's experts that are stored apart,
// as quantized ones are.
func NeedsFusedExperts(m *codec.Model) bool {
	if IsGPTOSS(m) {
		return true
	}
	weights := model.PerExpert(m).Weights()
	i := slices.IndexFunc(weights, func(w *codec.Weight) bool { return strings.Contains(w.Name, ".experts.0.") })
	if i < 0 {
		return false
	}
	arch := architecture.Of(m.Checkpoint.Config)
	if _, err := model.ParseConfig(m.Checkpoint.Config); err != nil || arch == nil {
		return false
	}
	block, _, _ := strings.Cut(weights[i].Name, ".experts.")
	return arch.Locate(block+".experts.down_proj").Kind.IsExperts() && !arch.Locate(weights[i].Name).Kind.IsExperts()
}

const renamedExpertsNote = "Only vLLM loads the candidate: its experts are named gate_proj, up_proj and down_proj, " +
	"as llm-compressor saves them. transformers 5 looks for w1, w3 and w2, and puts random weights in their place."

// notLoadedBy names the loaders that cannot run a candidate, though it is sound.
func notLoadedBy(source, candidate *codec.Model, layers []*layer) (loaders []string) {
	if source.Checkpoint.OutputNames() == diffusers {
		return []string{transformers, vLLM}
	}
	hasExpert := func(matches func(*layer) bool) bool {
		return slices.ContainsFunc(layers, func(l *layer) bool { return l.kind == expert && matches(l) })
	}
	hasDenseExperts := hasExpert(func(l *layer) bool { return !l.isPacked() })
	hasInt4 := slices.ContainsFunc(candidate.Weights(), format.IsInt4)
	failsInTransformers := candidate.HasRenamedExperts
	switch candidate.Method {
	case "bitsandbytes", "awq":
		failsInTransformers = failsInTransformers || hasExpert((*layer).isPacked)
	case "compressed-tensors":
		failsInTransformers = failsInTransformers || hasInt4 && hasDenseExperts || hasExpert(hasZeroPoints)
	}
	if NeedsFusedExperts(candidate) {
		failsInTransformers = hasExpert(func(l *layer) bool { return len(l.weight.Shape) == 2 })
	}
	if failsInTransformers {
		loaders = append(loaders, transformers)
	}
	misreadsScales := hasBlockScales(candidate) && VLLMLacksBlockFP8(candidate)
	if candidate.Method == "bitsandbytes" && hasDenseExperts || misreadsScales {
		loaders = append(loaders, vLLM)
	}
	return loaders
}

func hasZeroPoints(l *layer) bool {
	return slices.ContainsFunc(l.weight.Parts, func(part *safetensors.Tensor) bool {
		return strings.HasSuffix(part.Name, ".weight_zero_point")
	})
}
