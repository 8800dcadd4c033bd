package target

import (
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
)

// Loaders take gpt-oss's dense experts only when they are fused. Of the formats that requant writes, transformers
// loads its experts in none, and vLLM only as symmetric 4-bit integers in compressed-tensors, a matrix for each expert.

// gptOSSView fuses the experts of the blocks in which --skip matches one of their tensors, and splits the others.
func gptOSSView(source *codec.Model, patterns []string) *codec.Model {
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
	for _, weight := range split.Weights() {
		if module := expertsModule(weight.Name); module != "" && !staysFused[module] {
			weights = append(weights, format.WithVLLMCodes(weight))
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

// gptOSSServing says when vLLM computes the packed experts rightly.
const gptOSSServing = "serve it with --moe-backend humming or emulation, " +
	"since the Triton kernel that vLLM may choose by itself leaves out the experts' biases"

// followGPTOSSRules takes the fused experts out of the choice, and checks that the others can be packed.
func (c *linearChoice) followGPTOSSRules(r Request) error {
	var apart []*codec.Weight
	isExpanded := false
	for _, weight := range r.Source.Weights() {
		if separateExpert.MatchString(weight.Name) {
			apart = append(apart, weight)
		} else if expertsModule(weight.Name) != "" {
			c.reasons[weight.Name] = reasonSkipped
			isExpanded = isExpanded || weight.IsPacked()
		}
	}
	c.linears = slices.DeleteFunc(c.linears, func(l model.Linear) bool {
		_, isApart := r.Source.Weight(l.Module + codec.WeightSuffix)
		return !isApart
	})
	if isExpanded {
		c.notes = append(c.notes, "The skipped experts are quantized in the source, and will be larger when dense.")
	}
	if r.Options.To == job.ToNF4 {
		c.notes = append(c.notes, nf4DenseExpertsNote)
	}
	if len(apart) == 0 {
		return nil
	}
	c.notes = append(c.notes, "Only vLLM loads the packed experts: "+gptOSSServing+".")
	return checkPackedGPTOSS(r, apart)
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

// checkPackedGPTOSS refuses all but the one way in which experts can be packed.
func checkPackedGPTOSS(r Request, experts []*codec.Weight) error {
	const keepDense = "add --skip experts to quantize only the attention"
	switch {
	case r.Options.To != job.ToAWQ || r.Options.Layout == job.LayoutGEMM:
		return job.Refuse("neither transformers nor vLLM runs gpt-oss's experts in this format: %s, or use "+
			"--to awq --pack-experts in the %s layout, which only vLLM loads", keepDense, job.LayoutCompressedTensors)
	case slices.ContainsFunc(r.Source.Weights(), format.IsInt4):
		return job.Refuse("it holds 4-bit integers already, and gpt-oss's experts cannot be repacked: " +
			"convert the original model, or " + keepDense)
	case !r.Options.PackExperts:
		return job.Refuse("transformers 5 cannot load gpt-oss's experts as 4-bit integers: %s, "+
			"or --pack-experts for an output that only vLLM loads (%s)", keepDense, gptOSSServing)
	}
	if i := slices.IndexFunc(experts, func(w *codec.Weight) bool { return r.Skipped[w.Name] }); i >= 0 {
		return job.Refuse("--skip matches %s, but gpt-oss's experts stay dense only a block at a time: use --skip %s",
			experts[i].Name, expertsModule(experts[i].Name))
	}
	return nil
}
