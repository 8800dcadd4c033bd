package target

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/architecture"
	"github.com/requant-project/requant/target/loading"
)

// heads are the linear layers that transformers' task classes put on a decoder. All are listed whether or not they
// are stored, since a head may be tied to the embedding, or be added for fine-tuning.
var heads = []string{outputHead, "score", "qa_outputs"}

// skipList tells loaders which modules stay dense.
type skipList struct {
	// paths are module paths, which every loader matches.
	paths []string
	// patterns are Python's regular expressions, for modules whose paths the stored names do not give.
	patterns []string

	// taken holds the paths that are listed, and those that must not be.
	taken map[string]bool
	// quantized holds every path of a quantized module.
	quantized map[string]bool
	// knowsPaths says that those include the paths in transformers.
	knowsPaths bool
}

// newSkipList lists every matrix that is not quantized, those that the forward pass never reaches included.
func (c *linearChoice) newSkipList(source *codec.Model) skipList {
	list := skipList{quantized: map[string]bool{}, knowsPaths: c.arch != nil}
	for _, weight := range c.weights {
		list.quantized[strings.TrimSuffix(weight.Name, codec.WeightSuffix)] = true
		location := c.locate(weight)
		for _, path := range slices.Concat(location.Paths, location.OtherPaths) {
			list.quantized[path] = true
		}
	}
	list.taken = maps.Clone(list.quantized)
	for _, linear := range c.linears {
		if linear.Role == model.Routed && c.quantized[linear.Module+codec.WeightSuffix] {
			list.taken[linear.Fused] = true // the table has no path for experts that transformers cannot stack
		}
	}
	list.add(heads...)
	for _, weight := range source.Weights() {
		location := c.locate(weight)
		if len(weight.Shape) < 2 || isEmbedding(weight) || location.Kind == architecture.Embedding {
			continue
		}
		if !c.quantized[weight.Name] {
			list.addStored(weight)
		}
		// In a plain decoder, the matrices that the table lacks are routers, which no loader quantizes.
		if location.Kind != architecture.Unknown || !c.isPlainDecoder {
			list.addLoaded(weight, location)
		}
	}
	if loading.NeedsFusedExperts(source) {
		list.patterns = fusedExpertPatterns(source)
	}
	if c.arch != nil {
		list.addUnstored(c.arch)
	}
	if c.arch == nil && !c.isPlainDecoder && slices.ContainsFunc(source.Weights(), isUnidentified) {
		list.patterns = append(list.patterns, allBut(c.quantized))
	}
	return list
}

func (l *skipList) add(paths ...string) {
	for _, path := range paths {
		if path != "" && !l.taken[path] {
			l.paths, l.taken[path] = append(l.paths, path), true
		}
	}
}

// addStored lists a matrix by its stored name, which is what vLLM expects.
func (l *skipList) addStored(weight *codec.Weight) {
	for _, path := range modulePaths(weight) {
		l.add(path)
		// AutoModel loads the decoder without basePrefix, and a class with a head loads it with.
		if bare := strings.TrimPrefix(path, basePrefix); isInBlock(path) && !strings.Contains(path, ".experts.") {
			l.add(basePrefix+bare, bare)
		}
	}
}

// addLoaded lists a matrix by its paths in transformers, unless it is quantized.
func (l *skipList) addLoaded(weight *codec.Weight, location architecture.Location) {
	for _, path := range slices.Concat(location.Paths, location.OtherPaths) {
		if location.Kind != architecture.Unknown || isMatrix(weight) {
			l.add(path)
		}
		// Under block FP8, transformers replaces any module named experts, even a plain list of MLPs.
		if block, _, found := strings.Cut(path+".", ".experts."); found {
			l.add(block + ".experts")
		}
	}
}

func (l *skipList) addUnstored(arch *architecture.Architecture) {
	for _, path := range arch.Unstored() {
		if strings.Contains(path, "#") {
			l.patterns = append(l.patterns, exactly(path))
		} else {
			l.add(path)
		}
	}
}

// exactly returns a regular expression for a path and nothing under it.
func exactly(path string) string { return "^" + anyIndex(path) + "$" }

// anyIndex returns a regular expression for a path in which # stands for any index.
func anyIndex(path string) string { return strings.ReplaceAll(regexp.QuoteMeta(path), "#", `\d+`) }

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

// ignore returns the list as compressed-tensors takes it.
func (l *skipList) ignore() []string {
	entries := slices.Clone(l.paths)
	for _, pattern := range l.patterns {
		entries = append(entries, "re:"+pattern)
	}
	return entries
}

// notConverted returns the list as the other formats take it. Their loaders also match an entry as a part of a path.
// One that would thus cover a quantized module becomes an exact expression, or is refused if the paths are guesses.
func (l *skipList) notConverted() ([]string, error) {
	tooWide, covered := l.overlaps()
	if len(covered) > 0 && !l.knowsPaths {
		return nil, job.Refuse("loaders would take %s for a dense layer with a similar name: add --skip %s",
			covered[0], strings.Join(covered, " --skip "))
	}
	entries := slices.Concat(l.paths, l.patterns)
	for i, entry := range entries {
		if tooWide[entry] {
			entries[i] = exactly(entry)
		}
	}
	return entries, nil
}

// overlaps returns the entries that are the start, the end or a component of a quantized path, and those paths.
func (l *skipList) overlaps() (entries map[string]bool, modules []string) {
	listed, lengths := map[string]bool{}, map[int]bool{}
	for _, path := range l.paths {
		listed[path], lengths[len(path)] = true, true
	}
	entries = map[string]bool{}
	var parts []string
	for module := range l.quantized {
		parts = slices.AppendSeq(parts[:0], strings.SplitSeq(module, "."))
		for n := range lengths {
			if n < len(module) {
				parts = append(parts, module[:n], module[len(module)-n:])
			}
		}
		for _, part := range parts {
			if listed[part] {
				entries[part], modules = true, append(modules, module)
			}
		}
	}
	slices.Sort(modules)
	return entries, slices.Compact(modules)
}

// compressedConfig is a quantization_config of compressed-tensors that gives one scheme to every quantized layer.
func (c *linearChoice) compressedConfig(storage string, scheme map[string]any) map[string]any {
	scheme["targets"] = []string{"Linear"}
	config := map[string]any{
		"quant_method": "compressed-tensors", "format": storage, "quantization_status": "compressed",
		"ignore": c.dense.ignore(), "config_groups": map[string]any{"group_0": scheme},
	}
	// transformers would expand the weights at the first forward pass, but generate calls an encoder before that.
	if c.origin == fromTable && c.arch.HasParts() {
		config["dequantize"] = true
	}
	return config
}
