package job

import (
	"path"
	"path/filepath"
)

// FileChoice changes which of the source's side files an output gets. Patterns are shell globs of
// paths inside the source's folder, and one that names a folder covers what is in it.
type FileChoice struct {
	Include []string `json:"include,omitempty"`
	// Exclude wins over Include.
	Exclude []string `json:"exclude,omitempty"`
}

func (c FileChoice) checkPatterns() error {
	if err := checkFilePatterns("include", c.Include); err != nil {
		return err
	}
	return checkFilePatterns("exclude", c.Exclude)
}

func checkFilePatterns(flag string, patterns []string) error {
	for _, pattern := range patterns {
		if _, err := path.Match(pattern, ""); err != nil || !filepath.IsLocal(pattern) {
			return misuse(flag, "takes a pattern of paths inside the source's folder, such as 'evals/*.json', not %q", pattern)
		}
	}
	return nil
}
