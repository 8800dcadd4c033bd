package jsontext

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"slices"

	"github.com/tidwall/pretty"
)

// nonFinite holds the numbers that Python writes, although JSON does not allow them.
var nonFinite = []string{"NaN", "Infinity", "-Infinity"}

// Overflowing is a number that is valid JSON but fits no Go type, so it can be skipped over and never misread.
const Overflowing = "1e999"

// IsNonFinite reports whether a value is one of Python's non-finite numbers.
func IsNonFinite(value []byte) bool { return slices.Contains(nonFinite, string(value)) }

// Standard replaces Python's non-finite numbers with Overflowing. The result may be text itself.
func Standard(text []byte) []byte {
	if !bytes.Contains(text, []byte("NaN")) && !bytes.Contains(text, []byte("Infinity")) || json.Valid(text) {
		return text
	}
	standard, _ := io.ReadAll(ReplaceNonFinite(bytes.NewReader(text), Overflowing)) // reading memory cannot fail
	return standard
}

// Indent lays out JSON as Python's json.dumps(indent=2) does, and keeps the text of every key and value.
func Indent(text []byte) []byte { return pretty.PrettyOptions(text, &pretty.Options{Indent: "  "}) }

// DecodeObject decodes a JSON object that Python wrote into target, and returns it as standard JSON.
func DecodeObject(text []byte, target any) ([]byte, error) {
	object := Standard(text)
	if err := CheckObject(object); err != nil {
		return nil, err
	}
	return object, json.Unmarshal(object, target)
}

// ReplaceNonFinite replaces Python's non-finite numbers in a stream of JSON, and leaves its strings alone.
func ReplaceNonFinite(source io.Reader, replacement string) io.Reader {
	// The spaces keep a malformed number such as -NaN from becoming a valid one.
	return &replacer{source: bufio.NewReader(source), replacement: " " + replacement + " "}
}

type replacer struct {
	source            *bufio.Reader
	replacement       string
	inString, escaped bool
	pending           string // the part of a replacement that has not been read yet
}

func (r *replacer) Read(buffer []byte) (filled int, err error) {
	for ; filled < len(buffer); filled++ {
		if r.pending == "" && !r.inString {
			if err = r.skipNonFinite(); err != nil {
				return filled, err
			}
		}
		if r.pending != "" {
			buffer[filled], r.pending = r.pending[0], r.pending[1:]
			continue
		}
		if buffer[filled], err = r.source.ReadByte(); err != nil {
			return filled, err
		}
		if buffer[filled] == '"' && !r.escaped {
			r.inString = !r.inString
		}
		r.escaped = buffer[filled] == '\\' && !r.escaped
	}
	return filled, nil
}

func (r *replacer) skipNonFinite() error {
	ahead, err := r.source.Peek(len("-Infinity"))
	if err != nil && err != io.EOF {
		return err
	}
	for _, number := range nonFinite {
		if bytes.HasPrefix(ahead, []byte(number)) {
			r.pending = r.replacement
			_, err = r.source.Discard(len(number))
			return err
		}
	}
	return nil
}
