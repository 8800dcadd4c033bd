package job

import (
	"path"
	"path/filepath"
)

// FileChoice changes which of the source's other files, such as the tokenizer, an output gets. Patterns are globs of
// paths inside the source's folder, and one that names a folder covers what is in it.
type FileChoice struct {
	Include []string `json:"include,omitempty"`
	// Exclude wins over Include.
	Exclude []string `json:"exclude,omitempty"`
}

func checkFilePattern(flag, pattern string) error {
	if _, err := path.Match(pattern, ""); err != nil || !filepath.IsLocal(pattern) {
		return usageErrorf(flag,
			"takes a pattern of paths inside the source's folder, such as 'evals/*.json', not %q", pattern)
	}
	return nil
}
