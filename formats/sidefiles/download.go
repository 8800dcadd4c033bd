package sidefiles

import (
	"slices"
	"strings"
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

// weightFormats tell apart the formats of the main weights, in the order that they are preferred.
var weightFormats = []func(name string) bool{
	func(name string) bool {
		return strings.Contains(name, ".safetensors") && !strings.HasPrefix(name, "consolidated")
	},
	func(name string) bool { return strings.Contains(name, ".safetensors") },
	func(name string) bool { return strings.Contains(name, ".bin") },
}

func formatRank(name string) int {
	for rank, matches := range weightFormats {
		if matches(name) {
			return rank
		}
	}
	return len(weightFormats)
}
