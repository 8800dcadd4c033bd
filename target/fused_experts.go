package target

import (
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/loading"
)

// This file serves the families whose experts transformers loads only when they are fused and dense.
// vLLM takes quantized ones, as a matrix for each expert.

// fusedWhereSkipped fuses a block's experts if --skip matches one of their tensors, and splits the others.
func fusedWhereSkipped(source *codec.Model, patterns []string) *codec.Model {
	fused, split := model.StackedExperts(source), model.PerExpert(source)
	staysFused := map[string]bool{}
	for _, pattern := range patterns {
		skipped, _ := matchSkips(fused, []string{pattern}) // Decide refuses a pattern that is wrong
		for name := range skipped {
			staysFused[expertsModule(name)] = true
		}
	}
	var weights []*codec.Weight
	for _, weight := range fused.Weights() {
		if module := expertsModule(weight.Name); module == "" || staysFused[module] {
			weights = append(weights, weight)
		}
	}
	isGPTOSS := loading.IsGPTOSS(source)
	for _, weight := range split.Weights() {
		if module := expertsModule(weight.Name); module != "" && !staysFused[module] {
			if isGPTOSS {
				weight = format.WithVLLMCodes(weight)
			}
			weights = append(weights, weight)
		}
	}
	return source.WithWeights(weights)
}

var (
	inExperts      = regexp.MustCompile(`^(.*\.experts)\.`)
	separateExpert = regexp.MustCompile(`\.experts\.\d+\.`)
)

// expertsModule returns the module of routed experts that holds a weight, or "".
func expertsModule(name string) string {
	if match := inExperts.FindStringSubmatch(name); match != nil {
		return match[1]
	}
	return ""
}

// leaveFusedExperts takes the fused experts out of the choice, and checks that the others can be packed.
func (c *linearChoice) leaveFusedExperts(r Request) error {
	var apart []*codec.Weight
	var hasFused, isExpanded bool
	for _, weight := range r.Source.Weights() {
		if separateExpert.MatchString(weight.Name) {
			apart = append(apart, weight)
		} else if expertsModule(weight.Name) != "" {
			c.reasons[weight.Name] = reasonSkipped
			hasFused, isExpanded = true, isExpanded || weight.IsPacked()
		}
	}
	c.linears = slices.DeleteFunc(c.linears, func(l model.Linear) bool {
		_, isApart := r.Source.Weight(l.Module + codec.WeightSuffix)
		return !isApart
	})
	if isExpanded {
		c.notes = append(c.notes, "The skipped experts are quantized in the source, and will be larger when dense.")
	}
	c.leavesExpertsDense = hasFused && (r.Options.To == job.ToNF4 || len(apart) > 0 && !loading.IsGPTOSS(r.Source))
	switch {
	case len(apart) == 0:
		return nil
	case loading.IsGPTOSS(r.Source):
		c.notes = append(c.notes, "Only vLLM loads the packed experts: "+gptOSSServing+".")
		return checkPackedGPTOSS(r, apart)
	case !r.Options.PackExperts:
		return job.Refuse("transformers 5 loads the experts of %s only when they are dense: add --pack-experts for an "+
			"output that only vLLM loads, or --skip experts to quantize the rest, which saves little", c.arch.Type)
	}
	c.notes = append(c.notes, "Only vLLM loads the output: transformers 5 takes these experts only when dense.")
	return nil
}

// fusedExpertPatterns returns skip-list entries for the fused experts. vLLM's compressed-tensors asks about the
// projections of expert 0, and renames any plain entry that ends in down_proj, so only a pattern reaches them.
func fusedExpertPatterns(source *codec.Model) (patterns []string) {
	for _, weight := range source.Weights() {
		if module, isFused := strings.CutSuffix(weight.Name, ".experts.down_proj"); isFused {
			patterns = append(patterns, regexp.QuoteMeta(module+".experts.")+".*")
		}
	}
	return patterns
}
