package loading

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/dlclark/regexp2"
)

// placement says whether path[from:to] is where a loader would accept a literal entry.
type placement func(path string, from, to int) bool

func whole(path string, from, to int) bool { return from == 0 && to == len(path) }

func anywhere(string, int, int) bool { return true }

// parentOrSuffix is transformers' rule.
func parentOrSuffix(path string, from, to int) bool {
	return to == len(path) || from == 0 && to > 0 && (path[to] == '.' || path[to-1] == '.')
}

// parentOrComponent is vLLM's rule for bitsandbytes.
func parentOrComponent(path string, from, to int) bool {
	endsComponent := to == len(path) || path[to] == '.'
	return endsComponent && (from == 0 || path[from-1] == '.' && !strings.Contains(path[from:to], "."))
}

// matchTimeout stops an expression that backtracks without end. Sound ones take microseconds.
const matchTimeout = 5 * time.Second

// list is one key of a quantization_config, as one loader matches it against module paths.
type list struct {
	key string
	// selects says that the list names what is quantized, and not what stays dense.
	selects bool
	// err is set once an entry turns out to be no usable expression.
	err error

	// Literal entries are looked up by length, since a mixture of experts may have tens of thousands.
	literals map[string]bool
	lengths  []int
	accepts  placement
	patterns []pattern
}

type pattern struct {
	entry      string
	expression *regexp2.Regexp
	// exempts makes a match end the search with no result.
	exempts bool
}

func newList(key string, entries []string, accepts placement) *list {
	l := &list{key: key, literals: map[string]bool{}, accepts: accepts}
	for _, entry := range entries {
		l.literals[entry] = true
		if !slices.Contains(l.lengths, len(entry)) {
			l.lengths = append(l.lengths, len(entry))
		}
	}
	return l
}

// addPattern adds an expression that must match at the start of a path, as in Python's re.match.
func (l *list) addPattern(entry, expression string, exempts bool) {
	compiled, err := regexp2.Compile(`^(?:`+expression+`)`, regexp2.RE2)
	if err != nil {
		l.err = fmt.Errorf("%s has %q, which loaders take for a regular expression, and it is not one", l.key, entry)
		return
	}
	compiled.MatchTimeout = matchTimeout
	l.patterns = append(l.patterns, pattern{entry, compiled, exempts})
}

// classNames stand among a layer's paths where a list may name classes.
var classNames = []string{"Linear", "Embedding", "Module"}

// match returns an entry that covers a path.
func (l *list) match(path string) (entry string, found bool) {
	for _, length := range l.lengths {
		for from := 0; from+length <= len(path); from++ {
			if part := path[from : from+length]; l.accepts(path, from, from+length) && l.literals[part] {
				return part, true
			}
		}
	}
	if slices.Contains(classNames, path) {
		return "", false // expressions do not apply to classes
	}
	for _, p := range l.patterns {
		matches, err := p.expression.MatchString(path)
		if err != nil {
			l.patterns = nil
			l.err = fmt.Errorf("%s has %q, which takes too long to match against %s", l.key, p.entry, path)
			break
		}
		if matches {
			return p.entry, !p.exempts
		}
	}
	return "", false
}

func (l *list) matchAny(paths []string) (entry string, found bool) {
	for _, path := range paths {
		if entry, found = l.match(path); found {
			break
		}
	}
	return entry, found
}

var plainPath = regexp.MustCompile(`^[\w.]*$`)

// transformersList follows should_convert_module: an entry is an expression for a module or its parent, or a suffix.
func transformersList(key string, entries []string) *list {
	l := newList(key, entries, parentOrSuffix)
	for _, entry := range entries {
		if !plainPath.MatchString(entry) {
			l.addPattern(entry, `(?:`+entry+`)(?:(?<=\.)|(?=\.|$))`, false)
		}
	}
	return l
}

// compressedList takes whole paths, class names, and expressions after "re:".
func compressedList(key string, entries []string) *list {
	l := newList(key, entries, whole)
	for _, entry := range entries {
		if expression, isPattern := strings.CutPrefix(entry, "re:"); isPattern {
			l.addPattern(entry, expression, false)
		}
	}
	return l
}

// wildcardList takes substrings, and patterns with * and ?.
func wildcardList(key string, entries []string) *list {
	l := newList(key, entries, anywhere)
	for _, entry := range entries {
		if strings.ContainsAny(entry, "*?") {
			l.addPattern(entry, strings.NewReplacer(`\*`, `.*`, `\?`, `.`).Replace(regexp.QuoteMeta(entry))+`$`, false)
		}
	}
	return l
}

// dynamicList reads GPTQModel's overrides: the first expression that matches decides, and "-:" leaves a module dense.
func dynamicList(entries []string) *list {
	l := newList("dynamic", nil, whole)
	for _, entry := range entries {
		expression, skips := strings.CutPrefix(entry, "-:")
		l.addPattern(entry, strings.TrimPrefix(expression, "+:"), !skips)
	}
	return l
}
