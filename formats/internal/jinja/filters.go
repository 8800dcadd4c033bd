package jinja

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

type filter = func(value any, a Arguments) any

// filters is filled by init because map can apply filters in turn.
var filters map[string]filter

func applyFilter(name string, value any, a Arguments) any {
	apply := filters[name]
	if apply == nil {
		panic(unsupported("the filter %q", name))
	}
	return apply(value, a)
}

func init() {
	filters = map[string]filter{
		"upper": method("upper"), "lower": method("lower"), "capitalize": method("capitalize"), "trim": method("strip"),
		"center": method("center"), "replace": replaceFilter, "indent": indent, "truncate": truncate,
		"format":  formatFilter,
		"default": orDefault, "d": orDefault, "tojson": toJSON, "int": toInt, "float": toFloat, "round": round,
		"length": unary(length), "count": unary(length), "list": unary(iterate),
		"escape": unary(escape), "e": unary(escape), "map": mapFilter, "join": join, "sum": sum,
		"sort": sortFilter, "dictsort": dictSort, "unique": unique, "batch": batch,
		"select": selecting(true, false), "reject": selecting(false, false),
		"selectattr": selecting(true, true), "rejectattr": selecting(false, true),
		"min": extreme(slices.MinFunc), "max": extreme(slices.MaxFunc),

		"safe":      unary(func(value any) any { return markup(str(value)) }),
		"title":     unary(titleFilter),
		"wordcount": unary(func(value any) any { return len(word.FindAllString(str(value), -1)) }),
		"first":     unary(func(value any) any { return item(iterate(value), 0) }),
		"last":      unary(func(value any) any { return item(iterate(value), -1) }),
		"abs":       unary(func(value any) any { return operate("*", value, int(math.Copysign(1, float(value)))) }),
		"string":    unary(func(value any) any { return keepMarkup(value, str(value)) }),
		"reverse":   unary(reverse),
		"items":     unary(itemsFilter),
	}
}

var (
	titleWord = regexp.MustCompile(`[^-\s({\[<]+`)
	word      = regexp.MustCompile(`[\pL\pN_]+`)
	html      = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", "'", "&#39;", `"`, "&#34;")
)

func unary[T any](apply func(any) T) filter {
	return func(value any, _ Arguments) any { return apply(value) }
}

// method is the filter that calls a string method on the value's text.
func method(name string) filter {
	return func(value any, a Arguments) any { return keepMarkup(value, text(stringMethods[name](str(value), a))) }
}

func keepMarkup(original any, result string) any {
	if is[markup](original) {
		return markup(result)
	}
	return result
}

func escape(value any) markup {
	if safe, isMarkup := value.(markup); isMarkup {
		return safe
	}
	return markup(html.Replace(str(value)))
}

// titleFilter differs from the method: a word ends only at a space, a hyphen or an opening bracket.
func titleFilter(value any) string {
	return titleWord.ReplaceAllStringFunc(str(value), func(word string) string {
		_, size := utf8.DecodeRuneInString(word)
		return upper(word[:size]) + lower(word[size:])
	})
}

func replaceFilter(value any, a Arguments) any {
	return strings.Replace(str(value), str(a.need(0, "old")), str(a.need(1, "new")), integer(a.get(2, "count", -1)))
}

func formatFilter(value any, a Arguments) any {
	if len(a.named.items()) > 0 {
		return percentFormat(str(value), a.named)
	}
	return percentFormat(str(value), tuple(a.positional))
}

// indentation takes a string as it is, and a number as so many spaces.
func indentation(width any) string {
	if isString(width) {
		return text(width)
	}
	return strings.Repeat(" ", max(0, integer(width)))
}

func indent(value any, a Arguments) any {
	margin := indentation(a.get(0, "width", 4))
	indentsFirst, indentsBlank := isTrue(a.get(1, "first", false)), isTrue(a.get(2, "blank", false))
	lines := mapped(iterate(splitLines(text(value)+"\n", Arguments{})), text)
	for i, line := range lines {
		if i == 0 && indentsFirst || i > 0 && (line != "" || indentsBlank) {
			lines[i] = margin + line
		}
	}
	return strings.Join(lines, "\n")
}

func truncate(value any, a Arguments) any {
	limit, ending := integer(a.get(0, "length", 255)), text(a.get(2, "end", "..."))
	if length(value) <= limit+integer(a.get(3, "leeway", 5)) {
		return value
	}
	kept := text(slice(value, nil, limit-characterCount(ending), nil))
	if space := strings.LastIndexByte(kept, ' '); space >= 0 && !isTrue(a.get(1, "killwords", false)) {
		kept = kept[:space]
	}
	return kept + ending
}

func orDefault(value any, a Arguments) any {
	if is[undefined](value) || isTrue(a.get(1, "boolean", false)) && !isTrue(value) {
		return a.get(0, "default_value", "")
	}
	return value
}

func toFloat(value any, a Arguments) any {
	if isNumber(value) {
		return float(value)
	}
	if number, err := strconv.ParseFloat(strings.TrimSpace(str(value)), 64); err == nil {
		return number
	}
	return a.get(0, "default", 0.0)
}

func toInt(value any, a Arguments) any {
	base := integer(a.get(1, "base", 10))
	if number, err := strconv.ParseInt(strings.TrimSpace(str(value)), base, 64); err == nil {
		return int(number)
	}
	if number := float(toFloat(value, Arguments{positional: []any{math.NaN()}})); math.Abs(number) < math.MaxInt64 {
		return int(number)
	}
	return a.get(0, "default", 0)
}

func round(value any, a Arguments) any {
	digits := integer(a.get(0, "precision", 0))
	scale := math.Pow10(digits)
	switch rule := text(a.get(1, "method", "common")); {
	case rule == "ceil":
		return math.Ceil(float(value)*scale) / scale
	case rule == "floor":
		return math.Floor(float(value)*scale) / scale
	case digits < 0:
		panic(unsupported("rounding to a negative precision"))
	case !is[float64](value):
		return integer(value)
	}
	// Printing rounds the exact binary value, as Python's round does.
	return toFloat(strconv.FormatFloat(float(value), 'f', digits, 64), Arguments{})
}

func reverse(value any) any {
	if isString(value) {
		return slice(value, nil, nil, -1)
	}
	return generator(sliceOf(iterate(value), nil, nil, -1))
}

func itemsFilter(value any) generator {
	if is[undefined](value) {
		return nil
	}
	return as[*Dict](value, "a dict").items()
}

// getter returns the function that looks up a path such as "function.name". A nil path gives the item itself.
func getter(path any) func(any) any {
	if path == nil {
		return func(item any) any { return item }
	}
	return func(item any) any { return follow(item, strings.Split(str(path), ".")) }
}

// sortKey is getter, with strings in lower case unless case matters.
func sortKey(isCaseSensitive, path any) func(any) any {
	get := getter(path)
	return func(item any) any {
		key := get(item)
		if isString(key) && !isTrue(isCaseSensitive) {
			return lower(text(key))
		}
		return key
	}
}

// orEmpty lets map and select take None, as Jinja's do.
func orEmpty(value any) []any {
	if !isTrue(value) {
		return nil
	}
	return iterate(value)
}

func mapFilter(value any, a Arguments) any {
	path, byAttribute := a.named.Get("attribute")
	fallback, _ := a.named.Get("default")
	return generator(mapped(orEmpty(value), func(item any) any {
		if len(a.positional) > 0 || !byAttribute {
			return applyFilter(text(a.need(0, "filter")), item, a.from(1))
		}
		if item = getter(path)(item); is[undefined](item) && fallback != nil {
			return fallback
		}
		return item
	}))
}

func selecting(keepsMatches, byAttribute bool) filter {
	return func(value any, a Arguments) any {
		get := getter(nil)
		if byAttribute {
			get, a = getter(a.need(0, "attribute")), a.from(1)
		}
		return generator(slices.DeleteFunc(orEmpty(value), func(item any) bool {
			if len(a.positional) == 0 {
				return isTrue(get(item)) != keepsMatches
			}
			return applyTest(text(a.positional[0]), get(item), a.from(1)) != keepsMatches
		}))
	}
}

func join(value any, a Arguments) any {
	items := mapped(iterate(value), getter(a.get(1, "attribute", nil)))
	return strings.Join(mapped(items, str), str(a.get(0, "d", "")))
}

func sum(value any, a Arguments) any {
	total := a.get(1, "start", 0)
	for _, item := range mapped(iterate(value), getter(a.get(0, "attribute", nil))) {
		total = operate("+", total, item)
	}
	return total
}

func sorted(items []any, key func(any) any, isReversed any) []any {
	slices.SortStableFunc(items, func(a, b any) int {
		if isTrue(isReversed) {
			a, b = b, a
		}
		if equal(key(a), key(b)) { // even values that have no order, such as two that are undefined
			return 0
		}
		return compare(key(a), key(b))
	})
	return items
}

func sortFilter(value any, a Arguments) any {
	key := sortKey(a.get(1, "case_sensitive", false), a.get(2, "attribute", nil))
	return sorted(iterate(value), key, a.get(0, "reverse", false))
}

func dictSort(value any, a Arguments) any {
	position := 0
	if text(a.get(1, "by", "key")) == "value" {
		position = 1
	}
	key := sortKey(a.get(0, "case_sensitive", false), position)
	return sorted(as[*Dict](value, "a dict").items(), key, a.get(2, "reverse", false))
}

func unique(value any, a Arguments) any {
	key, seen := sortKey(a.get(0, "case_sensitive", false), a.get(1, "attribute", nil)), &Dict{}
	return generator(slices.DeleteFunc(iterate(value), func(item any) bool {
		_, isRepeat := seen.Get(key(item))
		seen.Set(key(item), nil)
		return isRepeat
	}))
}

func extreme(pick func([]any, func(a, b any) int) any) filter {
	return func(value any, a Arguments) any {
		items, key := iterate(value), sortKey(a.get(0, "case_sensitive", false), a.get(1, "attribute", nil))
		if len(items) == 0 {
			return undefined("the extreme of an empty list")
		}
		return pick(items, func(a, b any) int { return compare(key(a), key(b)) })
	}
}

func batch(value any, a Arguments) any {
	var batches generator
	size, filler := max(1, integer(a.need(0, "linecount"))), a.get(1, "fill_with", nil)
	for items := range slices.Chunk(iterate(value), size) {
		for filler != nil && len(items) < size {
			items = append(items, filler)
		}
		batches = append(batches, items)
	}
	return batches
}
