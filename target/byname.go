package target

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
)

// llamaLinear matches the names that are plain linear modules in every model of transformers.
var llamaLinear = regexp.MustCompile(
	`^(model\.)?layers\.\d+\.(self_attn|mlp)\.(q|k|v|o|qkv|gate|up|gate_up|down)_proj\.weight$`)

func isLlamaLinear(weight *codec.Weight) bool {
	return llamaLinear.MatchString(weight.Name) && isMatrix(weight)
}

var embeddingName = regexp.MustCompile(`^` + decoderPrefixes + embedding + `\.weight$`)

func isEmbedding(weight *codec.Weight) bool { return embeddingName.MatchString(weight.Name) }

func isEmbeddingOrHead(weight *codec.Weight) bool {
	module := strings.TrimPrefix(strings.TrimSuffix(weight.Name, codec.WeightSuffix), "language_model.")
	return isEmbedding(weight) || slices.Contains(heads, module)
}

// isUnidentified reports whether a matrix has a name that does not say what kind of module holds it.
func isUnidentified(weight *codec.Weight) bool {
	return len(weight.Shape) > 1 && weight.IsFloat() && !isEmbeddingOrHead(weight) && !isLlamaLinear(weight)
}

func isNamedAsExpert(weight *codec.Weight) bool {
	return isMatrix(weight) && strings.HasSuffix(model.FusedModule(weight.Name), ".experts")
}

// linearsByName serves model types that transformers lacks, if they are laid out as Llama is. A matrix of any
// other name may or may not be a linear module, so the user has to skip it.
func linearsByName(source *codec.Model, skipped map[string]bool, notKnown string) ([]model.Linear, error) {
	var linears []model.Linear
	var unknown []string
	for _, weight := range source.Weights() {
		module := strings.TrimSuffix(weight.Name, codec.WeightSuffix)
		switch {
		case isLlamaLinear(weight):
			linears = append(linears, model.Linear{Module: module, Fused: model.FusedModule(module)})
		case isUnidentified(weight) && !skipped[weight.Name]:
			unknown = append(unknown, module)
		}
	}
	if len(linears) == 0 || !slices.ContainsFunc(source.Weights(), isEmbedding) {
		return nil, job.Refuse("%s and cannot tell its linear layers, so a quantized copy might not load; "+
			"--to bf16, f16 and f32 work for any model", notKnown)
	}
	if len(unknown) > 0 {
		return nil, job.Refuse("%s, and cannot tell whether %d matrices such as %s are linear layers; "+
			"to keep them dense and quantize the rest, add %s",
			notKnown, len(unknown), unknown[0], skipFlags(unknown))
	}
	return linears, nil
}

var numbered = regexp.MustCompile(`\.\d+\b`)

func skipFlags(modules []string) string {
	flags := map[string]bool{}
	for _, module := range modules {
		flags["--skip '"+strings.ReplaceAll(numbered.ReplaceAllString(module, ".*"), "'", "?")+"'"] = true
	}
	return strings.Join(slices.Sorted(maps.Keys(flags)), " ")
}

// decoderPrefixes matches what transformers and vLLM put before a decoder's "layers", in any of their classes.
const decoderPrefixes = `(?:(?:model|language_model|text_model|transformer)\.)*`

// allBut returns a regular expression that matches every module except the given ones, which are in decoder blocks.
func allBut(quantized map[string]bool) string {
	blocksOf := map[string][]int{}
	for name := range quantized {
		module := strings.TrimSuffix(name, codec.WeightSuffix)
		for _, path := range []string{module, cmp.Or(model.FusedModule(module), module)} {
			_, inBlocks, _ := strings.Cut(path, blocksPrefix)
			number, inner, _ := strings.Cut(inBlocks, ".")
			block, _ := strconv.Atoi(number)               // every decoder numbers its blocks
			inner = numbered.ReplaceAllString(inner, ".#") // a block's experts share one fate
			blocksOf[inner] = append(blocksOf[inner], block)
		}
	}
	// Modules that are quantized in the same blocks share an alternative.
	modulesOf := map[string][]string{}
	for _, inner := range slices.Sorted(maps.Keys(blocksOf)) {
		var numbers []string
		for _, block := range slices.Compact(slices.Sorted(slices.Values(blocksOf[inner]))) {
			numbers = append(numbers, strconv.Itoa(block))
		}
		modulesOf[anyOf(numbers)] = append(modulesOf[anyOf(numbers)], anyIndex(inner))
	}
	var alternatives []string
	for _, blocks := range slices.Sorted(maps.Keys(modulesOf)) {
		alternatives = append(alternatives, blocks+`\.`+anyOf(modulesOf[blocks]))
	}
	return `(?!` + decoderPrefixes + `layers\.` + anyOf(alternatives) + `$).*`
}

func anyOf(alternatives []string) string { return "(?:" + strings.Join(alternatives, "|") + ")" }
