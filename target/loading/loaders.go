package loading

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
)

// loader is how one program decides which modules to build as quantized.
type loader struct {
	name  string
	lists []*list
	// paths are the names under which it looks a layer up. There are none if it does not consult the lists for it.
	paths func(*layer) []string
	// fallback, if it is set, gives the names that the lists were written for. A mismatch that they cure is a note.
	fallback func(*layer) []string
	// keepsHead says that it leaves the head dense whatever the lists hold.
	keepsHead bool
	// needsListed says which dense layers the lists must cover. It is nil for a loader that the lists were not
	// written for: tools spell entries for their own loader, and only an entry that hits a quantized layer is a fault.
	needsListed func(*layer) bool
}

const (
	transformers = report.Transformers
	vLLM         = report.VLLM

	notConvertedKey = "modules_to_not_convert"
)

// loadersOf returns the loaders of a quant_method.
func loadersOf(method string, config *settings) []loader {
	switch method {
	case "bitsandbytes":
		const key = "llm_int8_skip_modules"
		return []loader{
			swapsLinears(key, config.SkipModules),
			{name: vLLM, lists: []*list{newList(key, config.SkipModules, parentOrComponent)}, paths: inVLLM},
		}
	case "fbgemm_fp8":
		return []loader{swapsLinears(notConvertedKey, config.NotConverted)}
	case "fp8":
		return fp8Loaders(config)
	case "compressed-tensors":
		return compressedLoaders(config)
	case "awq":
		return awqLoaders(config)
	case "gptq":
		return gptqLoaders(config)
	case "auto-round":
		return autoRoundLoaders(config)
	case "modelopt":
		return modelOptLoaders(config)
	}
	return nil
}

// swapsLinears is transformers where it replaces linear modules only. A list replaces its default, which is the head.
func swapsLinears(key string, entries []string) loader {
	return loader{
		name: transformers, lists: []*list{transformersList(key, entries)}, paths: linearsInTransformers,
		keepsHead: entries == nil, needsListed: isSwappedOr(linear, head),
	}
}

// fp8Loaders each prefer a key of their own, and fall back on the other's.
func fp8Loaders(config *settings) []loader {
	const ignoredKey = "ignored_layers"
	first := swapsLinears(notConvertedKey, config.NotConverted)
	if config.NotConverted == nil && config.IgnoredLayers != nil {
		first = swapsLinears(ignoredKey, config.IgnoredLayers)
	}
	// Here transformers also replaces the experts' module, and renames the entries as it does the tensors.
	first.needsListed = isSwappedOr(linear, head, expert)
	first.paths = func(l *layer) []string {
		if l.kind == expert {
			return append([]string{l.fused}, l.inTransformers...)
		}
		return asStored(l)
	}
	second := loader{name: vLLM, lists: []*list{newList(notConvertedKey, config.NotConverted, whole)}, paths: inVLLM}
	if len(config.IgnoredLayers) > 0 {
		second.lists = []*list{newList(ignoredKey, config.IgnoredLayers, whole)}
		second.needsListed = isOfKind(linear, expert)
	}
	return []loader{first, second}
}

func compressedLoaders(config *settings) []loader {
	var entries []string
	for _, name := range slices.Sorted(maps.Keys(config.Groups)) {
		if config.Groups[name].Weights != nil {
			entries = append(entries, config.Groups[name].Targets...)
		}
	}
	targets := compressedList("the targets of config_groups", entries)
	targets.selects = true
	lists := []*list{compressedList("ignore", config.Ignore), targets}
	// transformers loads dense experts without an entry, unless they are stored apart in the 4-bit layout.
	isExpertForVLLM := func(l *layer) bool {
		return l.kind == expert && (l.hasPackedPeers || config.Format == "pack-quantized" && len(l.weight.Shape) == 2)
	}
	first := loader{
		name: transformers, lists: lists, paths: withClasses(linearsInTransformers),
		needsListed: isSwappedOr(linear, head, embedding),
	}
	if config.Version != nil { // the library turns transformers' paths into stored ones as it saves, for vLLM
		first.fallback = withClasses(asStored)
	}
	return []loader{
		first,
		{name: vLLM, lists: lists, paths: withClasses(inVLLM), needsListed: isExpertForVLLM},
	}
}

// awqLoaders go by substrings, as AutoAWQ does when it quantizes. GPTQModel writes this layout too, with its dynamic.
func awqLoaders(config *settings) []loader {
	lists := []*list{newList(notConvertedKey, config.NotConverted, anywhere), dynamicList(config.dynamicKeys())}
	return []loader{
		{
			name: transformers, lists: []*list{transformersList(notConvertedKey, config.NotConverted)},
			paths: linearsInTransformers,
		},
		{
			name: "a loader of AWQ", lists: lists, paths: inVLLM,
			keepsHead: !config.QuantizesHead, needsListed: isAmongPacked,
		},
	}
}

func gptqLoaders(config *settings) []loader {
	lists := []*list{dynamicList(config.dynamicKeys())}
	if entries := config.modulesInBlock(); len(entries) > 0 {
		// The list is about blocks, and says nothing of the head.
		inBlock := newList("modules_in_block_to_quantize", append(entries, "lm_head"), anywhere)
		inBlock.selects = true
		lists = append(lists, inBlock)
	}
	return []loader{
		{
			name: "a loader of GPTQ", lists: lists, paths: asStored,
			keepsHead: !config.QuantizesHead, needsListed: isAmongPacked,
		},
	}
}

func autoRoundLoaders(config *settings) []loader {
	var dense []string
	for path, override := range config.Overrides {
		if override.Bits >= 16 {
			dense = append(dense, path)
		}
	}
	lists := []*list{newList("extra_config", dense, whole)}
	return []loader{{name: "a loader of auto-round", lists: lists, paths: asStored}}
}

func modelOptLoaders(config *settings) []loader {
	excluded := wildcardList("ignore", config.Ignore)
	if config.Ignore == nil {
		excluded = wildcardList("exclude_modules", slices.Concat(config.Excluded, config.ModelOpt.Excluded))
	}
	result := loader{name: vLLM, lists: []*list{excluded}, paths: inVLLM}
	if config.algorithm() != "MIXED_PRECISION" { // which names each quantized layer
		result.needsListed = isAmongPacked
	}
	return []loader{result}
}

func isOfKind(kinds ...kind) func(*layer) bool {
	return func(l *layer) bool { return slices.Contains(kinds, l.kind) }
}

func isSwappedOr(kinds ...kind) func(*layer) bool {
	return func(l *layer) bool { return l.isSwapped || slices.Contains(kinds, l.kind) }
}

// isAmongPacked serves the tools that quantize the decoder's blocks, and leave all else dense without listing it.
func isAmongPacked(l *layer) bool { return (l.kind == linear || l.kind == expert) && l.hasPackedPeers }

func linearsInTransformers(l *layer) []string {
	if l.kind == expert {
		return nil
	}
	return l.inTransformers
}

func asStored(l *layer) []string { return append([]string{l.path}, l.inTransformers...) }

// inVLLM has both spellings of a path, since vLLM renames a list's entries to its own.
func inVLLM(l *layer) []string {
	return append([]string{l.path, cmp.Or(l.fused, l.path)}, l.inTransformers...)
}

// withClasses adds the names of a layer's classes, which compressed-tensors matches too.
func withClasses(paths func(*layer) []string) func(*layer) []string {
	return func(l *layer) []string {
		names := paths(l)
		if names == nil {
			return nil
		}
		class := "Linear"
		if l.kind == embedding {
			class = "Embedding"
		}
		return slices.Concat(names, []string{class, "Module"})
	}
}

func (s *settings) algorithm() string {
	return strings.ToUpper(cmp.Or(s.Algorithm, s.ModelOpt.Algorithm))
}

func (s *settings) dynamicKeys() []string {
	overrides, _ := checkpoint.ParseConfig(s.Dynamic) // nil, which has no keys, unless it is an object
	return overrides.Keys()
}

func (s *settings) modulesInBlock() (entries []string) {
	for _, raw := range s.ModulesInBlock {
		var one string
		var several []string
		if json.Unmarshal(raw, &several) != nil && json.Unmarshal(raw, &one) == nil {
			several = []string{one}
		}
		entries = append(entries, several...)
	}
	return entries
}
