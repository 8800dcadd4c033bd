package jinja

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// methodOf returns nil if the target has no such method. As in transformers' sandbox, none changes its target.
func methodOf(target any, name string) Function {
	switch target := target.(type) {
	case string, markup:
		return bind(stringMethods[name], text(target))
	case *Dict:
		return bind(dictMethods[name], target)
	case []any, tuple:
		items, _ := elements(target)
		return bind(listMethods[name], items)
	}
	return nil
}

func bind[T any](method func(T, Arguments) any, self T) Function {
	if method == nil {
		return nil
	}
	return func(a Arguments) any { return method(self, a) }
}

var dictMethods = map[string]func(*Dict, Arguments) any{
	"items": func(d *Dict, _ Arguments) any { return d.items() },
	"keys":  func(d *Dict, _ Arguments) any { return iterate(d) },
	"copy":  func(d *Dict, _ Arguments) any { return d.Clone() },
	"values": func(d *Dict, _ Arguments) any {
		return mapped(d.keys, func(key any) any { return d.values[hashed(key)] })
	},
	"get": func(d *Dict, a Arguments) any {
		if value, found := d.Get(a.need(0, "key")); found {
			return value
		}
		return a.get(1, "default", nil)
	},
}

var listMethods = map[string]func([]any, Arguments) any{
	"copy": func(items []any, _ Arguments) any { return items },
	"count": func(items []any, a Arguments) any {
		return len(slices.DeleteFunc(slices.Clone(items), func(item any) bool {
			return !equal(item, a.need(0, "value"))
		}))
	},
	"index": func(items []any, a Arguments) any {
		return found(slices.IndexFunc(items, func(item any) bool { return equal(item, a.need(0, "value")) }))
	},
}

// found turns the -1 of a failed search into an error, as Python's index() does.
func found(index int) int {
	if index < 0 {
		panic(failf("index did not find its argument"))
	}
	return index
}

type stringMethod = func(string, Arguments) any

// stringMethods is filled by init because format can call methods in turn.
var stringMethods map[string]stringMethod

func init() {
	isCased := func(s string) bool { return upper(s) != lower(s) }
	stringMethods = map[string]stringMethod{
		"upper": plain(upper), "lower": plain(lower), "capitalize": plain(capitalize), "title": plain(title),
		"casefold": plain(func(s string) string { return cases.Fold().String(s) }),
		"isupper":  plain(func(s string) bool { return isCased(s) && s == upper(s) }),
		"islower":  plain(func(s string) bool { return isCased(s) && s == lower(s) }),
		"istitle":  plain(func(s string) bool { return isCased(s) && s == title(s) }),
		"isascii":  plain(func(s string) bool { return len(s) == characterCount(s) }),

		"isspace": every(isSpace), "isalpha": every(unicode.IsLetter), "isnumeric": every(unicode.IsNumber),
		"isdigit": every(unicode.IsDigit), "isdecimal": every(unicode.IsDigit),
		"isalnum": every(func(r rune) bool { return unicode.In(r, unicode.L, unicode.N) }),

		"strip": strip(strings.TrimFunc), "lstrip": strip(strings.TrimLeftFunc), "rstrip": strip(strings.TrimRightFunc),
		"startswith": hasAffix(strings.HasPrefix), "endswith": hasAffix(strings.HasSuffix),
		"ljust": justify('<'), "rjust": justify('>'), "center": center,
		"split": split, "rsplit": rsplit, "splitlines": splitLines, "partition": partition, "rpartition": rpartition,
		"replace": replace, "format": braceFormat,

		"find":         func(s string, a Arguments) any { return find(s, a, strings.Index) },
		"rfind":        func(s string, a Arguments) any { return find(s, a, strings.LastIndex) },
		"index":        func(s string, a Arguments) any { return found(find(s, a, strings.Index)) },
		"rindex":       func(s string, a Arguments) any { return found(find(s, a, strings.LastIndex)) },
		"count":        func(s string, a Arguments) any { return strings.Count(within(s, a), text(a.need(0, "sub"))) },
		"removeprefix": func(s string, a Arguments) any { return strings.TrimPrefix(s, text(a.need(0, "prefix"))) },
		"removesuffix": func(s string, a Arguments) any { return strings.TrimSuffix(s, text(a.need(0, "suffix"))) },
		"zfill":        func(s string, a Arguments) any { return pad(s, '=', "0", integer(a.need(0, "width"))) },
		"join": func(s string, a Arguments) any {
			return strings.Join(mapped(iterate(a.need(0, "items")), text), s)
		},
	}
}

// isSpace is Python's str.isspace, which also counts the four separator control characters.
func isSpace(character rune) bool {
	return unicode.IsSpace(character) || 0x1C <= character && character <= 0x1F
}

func characterCount(s string) int { return utf8.RuneCountInString(s) }

func upper(s string) string { return cases.Upper(language.Und).String(s) }
func lower(s string) string { return cases.Lower(language.Und).String(s) }

func capitalize(s string) string {
	_, size := utf8.DecodeRuneInString(s)
	return cases.Title(language.Und).String(s[:size]) + lower(s[size:])
}

var casedRun = regexp.MustCompile(`[\p{Lu}\p{Ll}\p{Lt}]+`)

func title(s string) string { return casedRun.ReplaceAllStringFunc(s, capitalize) }

func plain[T any](method func(string) T) stringMethod {
	return func(s string, _ Arguments) any { return method(s) }
}

func every(accepts func(rune) bool) stringMethod {
	return plain(func(s string) bool { return s != "" && strings.TrimLeftFunc(s, accepts) == "" })
}

func strip(trim func(string, func(rune) bool) string) stringMethod {
	return func(s string, a Arguments) any {
		if set := a.get(0, "chars", nil); set != nil {
			return trim(s, func(character rune) bool { return strings.ContainsRune(text(set), character) })
		}
		return trim(s, isSpace)
	}
}

// within returns the part of s between the optional start and end that follow a method's first argument.
func within(s string, a Arguments) string {
	if len(a.positional) < 2 {
		return s
	}
	return text(slice(s, a.get(1, "start", nil), a.get(2, "end", nil), nil))
}

func hasAffix(has func(s, affix string) bool) stringMethod {
	return func(s string, a Arguments) any {
		affixes, isTuple := a.need(0, "affix").(tuple)
		if !isTuple {
			affixes = tuple{a.need(0, "affix")}
		}
		return slices.ContainsFunc(affixes, func(affix any) bool { return has(within(s, a), text(affix)) })
	}
}

// find returns an index in characters, not in bytes.
func find(s string, a Arguments, index func(s, part string) int) int {
	searched := within(s, a)
	offset := index(searched, text(a.need(0, "sub")))
	if offset < 0 {
		return -1
	}
	return length(slice(s, nil, a.get(1, "start", 0), nil)) + characterCount(searched[:offset])
}

func replace(s string, a Arguments) any {
	return strings.Replace(s, text(a.need(0, "old")), text(a.need(1, "new")), integer(a.get(2, "count", -1)))
}

func justify(alignment byte) stringMethod {
	return func(s string, a Arguments) any {
		return pad(s, alignment, text(a.get(1, "fillchar", " ")), integer(a.need(0, "width")))
	}
}

// center differs from the ^ of a format: where the width is odd, the spare character goes to the left.
func center(s string, a Arguments) any {
	width, fill := integer(a.get(0, "width", 80)), text(a.get(1, "fillchar", " "))
	if missing := width - characterCount(s); missing > 0 && missing&width&1 == 1 {
		s = fill + s
	}
	return pad(s, '^', fill, width)
}

func split(s string, a Arguments) any {
	return list(splitFromLeft(s, a.get(0, "sep", nil), integer(a.get(1, "maxsplit", -1))))
}

func splitFromLeft(s string, separator any, limit int) (parts []string) {
	if limit < 0 {
		limit = len(s)
	}
	if separator != nil {
		return strings.SplitN(s, nonEmpty(separator), limit+1)
	}
	for s = strings.TrimLeftFunc(s, isSpace); s != ""; s = strings.TrimLeftFunc(s, isSpace) {
		end := strings.IndexFunc(s, isSpace)
		if end < 0 || len(parts) == limit {
			end = len(s)
		}
		parts, s = append(parts, s[:end]), s[end:]
	}
	return parts
}

func nonEmpty(separator any) string {
	if text(separator) == "" {
		panic(failf("the separator is empty"))
	}
	return text(separator)
}

func rsplit(s string, a Arguments) any {
	reversed := func(s string) string { return text(slice(s, nil, nil, -1)) }
	separator := a.get(0, "sep", nil)
	if separator != nil {
		separator = reversed(text(separator))
	}
	parts := splitFromLeft(reversed(s), separator, integer(a.get(1, "maxsplit", -1)))
	slices.Reverse(parts)
	return list(mapped(parts, reversed))
}

var lineBreak = regexp.MustCompile(`\r\n|[\n\r\v\f\x1c-\x1e\x{85}\x{2028}\x{2029}]`)

func splitLines(s string, a Arguments) any {
	lines, start := []any{}, 0
	for _, found := range lineBreak.FindAllStringIndex(s, -1) {
		end := found[0]
		if isTrue(a.get(0, "keepends", false)) {
			end = found[1]
		}
		lines, start = append(lines, s[start:end]), found[1]
	}
	if start < len(s) {
		lines = append(lines, s[start:])
	}
	return lines
}

func partition(s string, a Arguments) any {
	separator := nonEmpty(a.need(0, "sep"))
	if before, after, isFound := strings.Cut(s, separator); isFound {
		return tuple{before, separator, after}
	}
	return tuple{s, "", ""}
}

func rpartition(s string, a Arguments) any {
	separator := nonEmpty(a.need(0, "sep"))
	if at := strings.LastIndex(s, separator); at >= 0 {
		return tuple{s[:at], separator, s[at+len(separator):]}
	}
	return tuple{"", "", s}
}
