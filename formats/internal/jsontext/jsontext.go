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

	syntax "github.com/go-json-experiment/json/jsontext"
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
func Members(object []byte) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		if !IsObject(object) {
			return
		}
		var key []byte
		for item := range items(object) {
			if key == nil {
				key = item
				continue
			}
			name, _ := String(key)
			if !yield(name, item) {
				return
			}
			key = nil
		}
	}
}

// Elements yields the values of a valid array, and nothing for any other value.
func Elements(array []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		if IsArray(array) {
			items(array)(yield)
		}
	}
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

// Tokens yields each string, bare word and punctuation mark of text with its offset. Text need not be valid.
func Tokens(text []byte) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		for start, end := 0, 0; start < len(text); start = end {
			end = start + 1
			switch classes[text[start]] {
			case space:
				continue
			case quote:
				for ; end < len(text) && text[end] != '"'; end++ {
					if text[end] == '\\' {
						end++
					}
				}
				end = min(end+1, len(text))
			case word:
				for end < len(text) && classes[text[end]] == word {
					end++
				}
			}
			if !yield(start, text[start:end:end]) {
				return
			}
		}
	}
}

const (
	word = iota
	space
	quote
	punctuation
)

var classes = [256]uint8{
	' ': space, '\t': space, '\r': space, '\n': space, '"': quote,
	'{': punctuation, '}': punctuation, '[': punctuation, ']': punctuation, ',': punctuation, ':': punctuation,
}

// items yields whatever lies directly inside a container: elements, or keys and values in turn.
func items(container []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		depth, start := 0, 0
		for offset, token := range Tokens(container) {
			if depth == 1 {
				start = offset
			}
			switch token[0] {
			case '{', '[':
				depth++
				continue
			case ',', ':':
				continue
			case '}', ']':
				depth--
			}
			if end := offset + len(token); depth == 1 && !yield(container[start:end:end]) {
				return
			}
		}
	}
}
