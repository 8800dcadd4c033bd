package jsontext

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"slices"
)

// nonFinite holds the numbers that Python writes into JSON, which has none such.
var nonFinite = []string{"NaN", "Infinity", "-Infinity"}

// Overflowing is a number that is valid JSON but fits no Go type, so it can be skipped over and never misread.
const Overflowing = "1e999"

// IsNonFinite reports whether a value is one of Python's non-finite numbers.
func IsNonFinite(value []byte) bool { return slices.Contains(nonFinite, string(value)) }

// Standard replaces Python's non-finite numbers with Overflowing.
func Standard(text []byte) []byte {
	var standard []byte
	copied := 0
	for offset, token := range Tokens(text) {
		if IsNonFinite(token) {
			standard = append(append(standard, text[copied:offset]...), Overflowing...)
			copied = offset + len(token)
		}
	}
	return append(standard, text[copied:]...)
}

// DecodeObject decodes a JSON object that Python wrote into target, and returns it as standard JSON.
func DecodeObject(text []byte, target any) ([]byte, error) {
	object := Standard(text)
	if err := CheckObject(object); err != nil {
		return nil, err
	}
	return object, json.Unmarshal(object, target)
}

// NonFiniteAsNull replaces Python's non-finite numbers in a stream with null, which is what NaN means in a data set.
func NonFiniteAsNull(source io.Reader) io.Reader { return &nuller{source: bufio.NewReader(source)} }

type nuller struct {
	source            *bufio.Reader
	inString, escaped bool
	owed              string // what is left to give of a null
}

func (n *nuller) Read(buffer []byte) (filled int, err error) {
	for ; filled < len(buffer); filled++ {
		if n.owed == "" && !n.inString {
			if err = n.skipNonFinite(); err != nil {
				return filled, err
			}
		}
		if n.owed != "" {
			buffer[filled], n.owed = n.owed[0], n.owed[1:]
			continue
		}
		if buffer[filled], err = n.source.ReadByte(); err != nil {
			return filled, err
		}
		if buffer[filled] == '"' && !n.escaped {
			n.inString = !n.inString
		}
		n.escaped = buffer[filled] == '\\' && !n.escaped
	}
	return filled, nil
}

func (n *nuller) skipNonFinite() error {
	ahead, err := n.source.Peek(len("-Infinity"))
	if err != nil && err != io.EOF {
		return err
	}
	for _, number := range nonFinite {
		if bytes.HasPrefix(ahead, []byte(number)) {
			n.owed = "null"
			_, err = n.source.Discard(len(number))
			return err
		}
	}
	return nil
}
