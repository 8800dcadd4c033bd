package sidefiles

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
)

// ToDownload picks from a repository's files, given as slash-separated paths, those that a conversion may read.
// It drops training state, exports, and all but one format of the main weights.
func ToDownload(paths []string) []string {
	best := len(weightFormats)
	for _, relative := range paths {
		if IsMainWeights(relative) && !strings.HasSuffix(relative, ".json") {
			best = min(best, formatRank(relative))
		}
	}
	return slices.DeleteFunc(slices.Clone(paths), func(relative string) bool {
		if IsMainWeights(relative) {
			return formatRank(relative) != best || best == len(weightFormats)
		}
		return inKnownFolder(relative) || reasonByName(relative, false) != ""
	})
}

// The names that ToLoad tells apart, beside those of the allow-list.
var (
	weightVariant = anyOf(`.*\.(fp\d+|bf16|ema|non_ema)[-.].*`)
	// moduleFolder is how sentence-transformers names the folder of a module, such as 1_Pooling.
	moduleFolder = anyOf(`\d+_\w+`)
)

// ToLoad narrows the result of ToDownload to the files that loaders need to see the same model.
// from_pretrained fetches no documents, and no second copy of a vocabulary or of the quantization settings.
func ToLoad(paths []string) []string {
	hasTokenizerJSON := slices.Contains(paths, "tokenizer.json")
	hasPlainWeights := slices.ContainsFunc(paths, func(relative string) bool {
		return IsMainWeights(relative) && !weightVariant.MatchString(relative)
	})
	isNeeded := func(relative string) bool {
		folder, name := path.Dir(relative), path.Base(relative)
		switch {
		case folder != ".":
			isPart := moduleFolder.MatchString(folder) || processorFolder.MatchString(folder)
			return isPart && (moduleFile.MatchString(name) || isLoaderName(name))
		case IsMainWeights(name):
			return !hasPlainWeights || !weightVariant.MatchString(name)
		case IsVocabulary(name):
			return !hasTokenizerJSON || name == "tokenizer.json"
		}
		return name == checkpoint.ConfigName || adapterFile.MatchString(name) || companionWeights.MatchString(name) ||
			isLoaderName(name) && !quantizationFile.MatchString(name)
	}
	return slices.DeleteFunc(slices.Clone(paths), func(relative string) bool { return !isNeeded(relative) })
}

// weightFormats match the formats of the main weights, the preferred one first.
var weightFormats = []*regexp.Regexp{
	anyOf(`(\w+_)?model\b.*\.safetensors.*`), anyOf(`consolidated.*\.safetensors.*`), anyOf(`.*\.bin.*`),
}

// formatRank returns len(weightFormats) for a format that requant does not read.
func formatRank(name string) int {
	for rank, format := range weightFormats {
		if format.MatchString(name) {
			return rank
		}
	}
	return len(weightFormats)
}
