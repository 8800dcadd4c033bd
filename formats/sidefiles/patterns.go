package sidefiles

import (
	"path"
	"strings"
)

// globEscaper turns a file's name into the pattern that matches only that name.
var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`)

// matches reports whether any pattern names a path or a folder above it, and notes the patterns that do.
func (s *selector) matches(patterns []string, relative string) (found bool) {
	for _, pattern := range patterns {
		if matchesPrefix(pattern, relative) && strings.Count(path.Clean(pattern), "/") <= strings.Count(relative, "/") {
			s.matched[pattern], found = true, true
		}
	}
	return found
}

// matchesPrefix reports whether a pattern and a path match in all the components that both have. As in a shell, a
// hidden name is matched only by a part that starts with a dot, so including a folder leaves out the .env in it.
func matchesPrefix(pattern, relative string) bool {
	parts := strings.Split(path.Clean(pattern), "/")
	for i, name := range strings.Split(relative, "/") {
		part := "*"
		if i < len(parts) {
			part = parts[i]
		}
		agrees, _ := path.Match(part, name) // the request's checks have refused malformed patterns
		if !agrees || strings.HasPrefix(name, ".") && !strings.HasPrefix(part, ".") {
			return false
		}
	}
	return true
}
