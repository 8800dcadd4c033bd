package chat

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// translator rewrites the Jinja that chat templates use and gonja misreads into forms that it reads right:
//
//   - a conditional inside a larger expression becomes one of "and" and "or";
//   - string literals become variables, since it gets escapes wrong and does not join neighbouring literals;
//   - x[-n] becomes x[-n:][0], since it finds nothing when x has exactly n items;
//   - a comma before a closing brace or square bracket is dropped;
//   - transformers' {% generation %}, which only marks a span, becomes an "if".
type translator struct {
	words    []string // what is left of the current tag
	literals map[string]any
}

// translate returns the rewritten source, and the values of the variables that stand for its literals.
func translate(source string) (string, map[string]any) {
	const quoted = `"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'`
	opening := regexp.MustCompile(`(?s)\{#.*?#\}|\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw|(\{[{%][-+]?)`)
	word := regexp.MustCompile(`(?s)^(?:` + quoted + `|\s+|\w+|[=!<>]=|.)`)
	closing := regexp.MustCompile(`^[-+]?[%}]\}`)

	t := translator{literals: map[string]any{}}
	var result strings.Builder
	source = strings.ReplaceAll(source, "\r\n", "\n")
	for match := opening.FindStringSubmatchIndex(source); match != nil; match = opening.FindStringSubmatchIndex(source) {
		result.WriteString(source[:match[1]])
		isTag := match[2] >= 0
		isStatement := isTag && source[match[2]+1] == '%'
		if source = source[match[1]:]; !isTag {
			continue
		}
		for depth := 0; source != "" && (depth > 0 || !closing.MatchString(source)); {
			next := word.FindString(source)
			t.words, source = append(t.words, next), source[len(next):]
			depth += nesting(next)
		}
		result.WriteString(t.tag(isStatement))
	}
	return result.String() + source, t.literals
}

func nesting(word string) int {
	switch word {
	case "(", "[", "{":
		return 1
	case ")", "]", "}":
		return -1
	}
	return 0
}

func isSpace(word string) bool { return strings.TrimFunc(word, unicode.IsSpace) == "" }

func (t *translator) tag(isStatement bool) string {
	defer func() { t.words = nil }()
	start := slices.IndexFunc(t.words, func(word string) bool { return !isSpace(word) })
	if !isStatement || start < 0 {
		return t.expressions(true)
	}
	keyword := t.words[start]
	t.words = t.words[start+1:]
	switch keyword {
	case "generation":
		return " if true "
	case "endgeneration":
		return " endif "
	}
	return " " + keyword + " " + t.expressions(keyword != "for") // the "if" of a loop is a filter
}

// expressions translates up to and including the bracket that closes the current one.
func (t *translator) expressions(hasConditionals bool) string {
	var result strings.Builder
	var terms []string
	finish := func(separator string) {
		if hasConditionals {
			terms = []string{conditional(terms)}
		}
		result.WriteString(strings.Join(terms, "") + separator)
		terms = nil
	}
	lastLiteral := ""
	for len(t.words) > 0 {
		word := t.words[0]
		t.words = t.words[1:]
		if len(word) > 1 && (word[0] == '"' || word[0] == '\'') {
			if lastLiteral == "" {
				lastLiteral = fmt.Sprintf("_literal%d", len(t.literals))
				terms, t.literals[lastLiteral] = append(terms, " "+lastLiteral+" "), ""
			}
			t.literals[lastLiteral] = fmt.Sprint(t.literals[lastLiteral], unescape(word[1:len(word)-1]))
			continue
		}
		switch {
		case nesting(word) > 0:
			group := word + t.expressions(true)
			if len(terms) > 0 && !isSpace(terms[len(terms)-1]) && isNegativeIndex(group) {
				group = strings.TrimSuffix(group, "]") + ":][0]"
			}
			terms = append(terms, group)
		case nesting(word) < 0:
			if isSpace(strings.Join(terms, "")) && word != ")" {
				return strings.TrimSuffix(result.String(), ",") + word
			}
			finish(word)
			return result.String()
		case word == "," || word == ":" || word == "=":
			finish(word)
		default:
			terms = append(terms, word)
		}
		if !isSpace(word) {
			lastLiteral = ""
		}
	}
	finish("")
	return result.String()
}

func isNegativeIndex(group string) bool {
	index, err := strconv.Atoi(strings.Trim(group, "[] "))
	return err == nil && index < 0
}

// conditional rewrites "A if B else C". A list of one item is always true, so only the chosen side is evaluated.
func conditional(terms []string) string {
	at := slices.Index(terms, "if")
	if at < 0 {
		return strings.Join(terms, "")
	}
	condition, otherwise := terms[at+1:], "none"
	if end := slices.Index(condition, "else"); end >= 0 {
		condition, otherwise = condition[:end], conditional(condition[end+1:])
	}
	return fmt.Sprintf(" ((%s) and [%s] or [%s])[0] ", strings.Join(condition, ""), strings.Join(terms[:at], ""), otherwise)
}

// unescape reads the body of a literal as Python does: an unknown escape keeps its backslash.
func unescape(body string) string {
	var text strings.Builder
	for {
		before, after, found := strings.Cut(body, `\`)
		if text.WriteString(before); !found {
			return text.String()
		}
		quote := byte('"')
		if strings.HasPrefix(after, "'") {
			quote = '\''
		}
		character, _, rest, err := strconv.UnquoteChar(`\`+after, quote)
		if err != nil {
			character, rest = '\\', after
		}
		text.WriteRune(character)
		body = rest
	}
}
