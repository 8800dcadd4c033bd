package jinja

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/tidwall/gjson"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

// FromJSON decodes one JSON value as Python does: an object becomes a *Dict, and a whole number an int.
func FromJSON(content []byte) (any, error) {
	if !json.Valid(content) {
		return nil, errors.New("not valid JSON")
	}
	return decodeValid(gjson.ParseBytes(content)), nil
}

func decodeValid(value gjson.Result) any {
	switch {
	case value.IsArray():
		return mapped(value.Array(), decodeValid)
	case value.IsObject():
		object := &Dict{}
		for key, member := range value.ForEach {
			object.Set(decodeValid(key), decodeValid(member))
		}
		return object
	case value.Type == gjson.String:
		text, _ := jsontext.String([]byte(value.Raw)) // gjson would drop what follows half of a surrogate pair
		return text
	}
	if whole, err := strconv.Atoi(value.Raw); err == nil {
		return whole
	}
	return value.Value()
}

// jsonStyle holds the arguments of Python's json.dumps, which is what transformers makes of tojson.
type jsonStyle struct {
	newline, indent, comma, colon string
	isASCII, sortsKeys            bool
}

func toJSON(value any, a Arguments) any {
	style := jsonStyle{comma: ", ", colon: ": "}
	style.isASCII, style.sortsKeys = isTrue(a.get(0, "ensure_ascii", false)), isTrue(a.get(3, "sort_keys", false))
	if width := a.get(1, "indent", nil); width != nil {
		style.newline, style.indent, style.comma = "\n", indentation(width), ","
	}
	if separators := a.get(2, "separators", nil); separators != nil {
		pair := unpack(separators, 2)
		style.comma, style.colon = text(pair[0]), text(pair[1])
	}
	return style.dump(value, style.newline)
}

func (s jsonStyle) dump(value any, lineStart string) string {
	inner := lineStart + s.indent
	enclose := func(opening string, parts []string, closing string) string {
		if len(parts) == 0 {
			return opening + closing
		}
		return opening + inner + strings.Join(parts, s.comma+inner) + lineStart + closing
	}
	switch value := value.(type) {
	case nil:
		return "null"
	case bool, int, float64:
		return strings.ToLower(repr(value))
	case string, markup:
		return s.quote(text(value))
	case []any, tuple:
		return enclose("[", mapped(iterate(value), func(element any) string { return s.dump(element, inner) }), "]")
	case *Dict:
		keys := iterate(value)
		if s.sortsKeys {
			keys = sorted(keys, getter(nil), false)
		}
		return enclose("{", mapped(keys, func(key any) string {
			entry, _ := value.Get(key)
			if !isString(key) {
				key = s.dump(key, "")
			}
			return s.quote(text(key)) + s.colon + s.dump(entry, inner)
		}), "}")
	}
	panic(failf("cannot write %s as JSON", describe(value)))
}

func (s jsonStyle) quote(value string) string {
	quoted := string(jsontext.AppendQuoted(nil, value))
	if !s.isASCII {
		return quoted
	}
	var escaped []byte
	for _, unit := range utf16.Encode([]rune(quoted)) {
		if unit < 0x7F {
			escaped = append(escaped, byte(unit))
		} else {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	return string(escaped)
}
