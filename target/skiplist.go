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

// heads are the linear layers that transformers' task classes put on a decoder. All are listed whether or not they
// are stored, since a head may be tied to the embedding, or be added for fine-tuning.
var heads = []string{outputHead, "score", "qa_outputs"}

// skipList tells loaders which modules stay dense.
type skipList struct {
	// paths are module paths, which every loader matches.
	paths []string
	// pattern, if it is set, is a Python regular expression for every module but the quantized ones. transformers
	// renames the modules of many architectures as it loads them, so their stored paths would match nothing there.
	pattern string
}

// newSkipList lists every matrix that is not quantized, those that the forward pass never reaches included.
func newSkipList(source *codec.Model, quantized map[string]bool) skipList {
	list, listed := skipList{}, map[string]bool{"": true}
	add := func(path string) {
		if !listed[path] {
			list.paths, listed[path] = append(list.paths, path), true
		}
	}
	for _, head := range heads {
		add(head)
	}
	for _, weight := range source.Weights() {
		if quantized[weight.Name] || isEmbedding(weight) {
			continue
		}
		for _, path := range modulePaths(weight) {
			add(path)
			// AutoModel loads the decoder without basePrefix, and a class with a head loads it with.
			if bare := strings.TrimPrefix(path, basePrefix); isInBlock(path) && !strings.Contains(path, ".experts.") {
				add(basePrefix + bare)
				add(bare)
			}
		}
	}
	return list
}

func isInBlock(path string) bool {
	return strings.HasPrefix(strings.TrimPrefix(path, basePrefix), blocksPrefix)
}

// modulePaths names the modules that hold a matrix, or a stack of experts, in transformers and in vLLM.
func modulePaths(weight *codec.Weight) []string {
	module, isModule := strings.CutSuffix(weight.Name, codec.WeightSuffix)
	fused := model.FusedModule(module)
	switch shape := weight.Shape; {
	case len(shape) == 2 && isModule:
		return []string{module, fused}
	case len(shape) != 3 || shape[1] == 1: // the second is a depthwise convolution
		return nil
	case strings.HasSuffix(fused, ".experts"):
		return []string{fused}
	case isInBlock(module):
		// Loaders move a stack such as GraniteMoE's input_linear into a sibling module named experts.
		return []string{module[:strings.LastIndexByte(module, '.')] + ".experts"}
	}
	return nil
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
			block, _ := strconv.Atoi(number) // every decoder numbers its blocks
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
		modules := strings.ReplaceAll(regexp.QuoteMeta(inner), "#", `\d+`)
		modulesOf[anyOf(numbers)] = append(modulesOf[anyOf(numbers)], modules)
	}
	var alternatives []string
	for _, blocks := range slices.Sorted(maps.Keys(modulesOf)) {
		alternatives = append(alternatives, blocks+`\.`+anyOf(modulesOf[blocks]))
	}
	return `(?!` + decoderPrefixes + `layers\.` + anyOf(alternatives) + `$).*`
}

func anyOf(alternatives []string) string { return "(?:" + strings.Join(alternatives, "|") + ")" }

// ignore returns the list as compressed-tensors takes it.
func (l skipList) ignore() []string {
	if l.pattern == "" {
		return l.paths
	}
	return append(slices.Clip(l.paths), "re:"+l.pattern)
}

// notConverted returns the list as the other formats take it. Their loaders also match an entry
// as the start or the end of a path, so it refuses a list that would cover a quantized module.
func (l skipList) notConverted(quantized map[string]bool) ([]string, error) {
	listed, lengths := map[string]bool{}, map[int]bool{}
	for _, path := range l.paths {
		listed[path], lengths[len(path)] = true, true
	}
	ends := slices.Sorted(maps.Keys(lengths))
	var covered, flags []string
	for _, name := range slices.Sorted(maps.Keys(quantized)) {
		module := strings.TrimSuffix(name, codec.WeightSuffix)
		if slices.ContainsFunc(ends, func(n int) bool {
			return n < len(module) && (listed[module[:n]] || listed[module[len(module)-n:]])
		}) {
			covered, flags = append(covered, module), append(flags, "--skip "+module)
		}
	}
	if len(covered) > 0 {
		return nil, job.Refuse("loaders would take %s for a dense layer with a similar name: add %s",
			covered[0], strings.Join(flags, " "))
	}
	if l.pattern == "" {
		return l.paths, nil
	}
	return append(slices.Clip(l.paths), l.pattern), nil
}

// compressedConfig is a quantization_config of compressed-tensors that gives one scheme to every quantized layer.
func (c *linearChoice) compressedConfig(storage string, scheme map[string]any) map[string]any {
	scheme["targets"] = []string{"Linear"}
	return map[string]any{
		"quant_method": "compressed-tensors", "format": storage, "quantization_status": "compressed",
		"ignore": c.dense.ignore(), "config_groups": map[string]any{"group_0": scheme},
	}
}
