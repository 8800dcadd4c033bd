// Package jsontext takes JSON apart without re-encoding it. Unlike decoding into a map or a struct, it keeps
// the order of keys, their case, repeated keys and the exact text of values.
package jsontext

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"unicode/utf8"
	"unsafe"

	syntax "github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
)

// Space holds the characters that JSON allows between tokens.
const Space = " \t\r\n"

// CheckObject reports why text is not one JSON object in UTF-8.
func CheckObject(text []byte) error {
	if !utf8.Valid(text) {
		return errors.New("not valid UTF-8")
	}
	if !json.Valid(text) {
		err := json.Unmarshal(text, new(struct{}))
		if invalid, ok := errors.AsType[*json.SyntaxError](err); ok {
			return fmt.Errorf("not valid JSON at line %d: %w", 1+bytes.Count(text[:invalid.Offset], []byte("\n")), err)
		}
		return fmt.Errorf("not valid JSON: %w", err)
	}
	if !IsObject(text) {
		return errors.New("not a JSON object")
	}
	return nil
}

// IsObject reports whether a valid JSON value is an object.
func IsObject(value []byte) bool { return bytes.HasPrefix(bytes.TrimLeft(value, Space), []byte("{")) }

// IsArray reports whether a valid JSON value is an array.
func IsArray(value []byte) bool { return bytes.HasPrefix(bytes.TrimLeft(value, Space), []byte("[")) }

// IsNull reports whether a value that Members or Elements yielded is null or absent.
func IsNull(value []byte) bool { return len(value) == 0 || string(value) == "null" }

// Members yields the keys and values of a valid object in order, and nothing for any other value.
// Like Elements, it accepts Python's non-finite numbers, and its values share the container's memory.
func Members(object []byte) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		if IsObject(object) {
			parseInPlace(object).ForEach(func(key, value gjson.Result) bool {
				name, _ := String(textOf(key, object))
				return yield(name, textOf(value, object))
			})
		}
	}
}

// Elements yields the values of a valid array, and nothing for any other value.
func Elements(array []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		if IsArray(array) {
			parseInPlace(array).ForEach(func(_, value gjson.Result) bool { return yield(textOf(value, array)) })
		}
	}
}

// parseInPlace avoids the copy that gjson.ParseBytes makes. The result's strings must not outlive the iteration.
func parseInPlace(text []byte) gjson.Result { return gjson.Parse(unsafe.String(&text[0], len(text))) }

func textOf(item gjson.Result, container []byte) []byte {
	end := item.Index + len(item.Raw)
	return container[item.Index:end:end]
}

// Unquote decodes a valid value, if it is a string. The result may share the value's memory.
func Unquote(value []byte) (text []byte, ok bool) {
	if len(value) < 2 || value[0] != '"' {
		return nil, false
	}
	if bytes.IndexByte(value, '\\') < 0 {
		return value[1 : len(value)-1], true
	}
	text, _ = syntax.AppendUnquote(make([]byte, 0, len(value)), value) // half of a surrogate pair becomes U+FFFD
	return text, true
}

// String is Unquote into a string.
func String(value []byte) (text string, ok bool) {
	unquoted, ok := Unquote(value)
	return string(unquoted), ok
}

// AppendQuoted escapes only what JSON requires. Invalid UTF-8 becomes U+FFFD.
func AppendQuoted(text []byte, value string) []byte {
	text, _ = syntax.AppendQuote(text, value)
	return text
}

// Encode returns compact JSON that leaves <, > and & as they are.
func Encode(value any) ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return bytes.TrimSuffix(text.Bytes(), []byte("\n")), err
}
