package job

import (
	"regexp"
	"strings"
)

// CompileSkip turns a skip pattern into a matcher of tensor names. A pattern matches
// whole dotted components, so "layers.1" leaves out layer 10; * and ? are wildcards.
// After "re:" comes a regular expression that may match anywhere.
func CompileSkip(pattern string) (*regexp.Regexp, error) {
	expression, isRegexp := strings.CutPrefix(pattern, "re:")
	if strings.Trim(expression, ".") == "" {
		return nil, usageErrorf("skip", "needs a pattern")
	}
	if !isRegexp {
		glob := strings.NewReplacer(`\*`, `.*`, `\?`, `.`).Replace(regexp.QuoteMeta(strings.Trim(pattern, ".")))
		expression = `(^|\.)` + glob + `(\.|$)`
	}
	matcher, err := regexp.Compile(expression)
	if err != nil {
		return nil, usageErrorf("skip", "pattern %q is wrong: %v", pattern, err)
	}
	return matcher, nil
}

func checkSkipPattern(_, pattern string) error {
	_, err := CompileSkip(pattern)
	return err
}
