package jsontext

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"

	syntax "github.com/go-json-experiment/json/jsontext"
)

// Reader validates and parses a large JSON object in one pass. The caller must consume each value at which Members or
// Elements stops, with one of them or with Value. After a syntax error Reader yields nothing more, so check Finish
// before reporting that something is missing.
type Reader struct {
	text    []byte
	decoder *syntax.Decoder
	err     error
}

// NewReader reads text in place, and never changes it.
func NewReader(text []byte) *Reader {
	return &Reader{text: text, decoder: syntax.NewDecoder(bytes.NewBuffer(text), syntax.AllowDuplicateNames(true))}
}

// Finish reports why the text is not one JSON object, however much of it has been read.
func (r *Reader) Finish() error {
	if r.err != nil {
		return cmp.Or(CheckObject(r.text), fmt.Errorf("not valid JSON: %w", r.err))
	}
	if r.decoder.StackDepth() == 0 && r.decoder.InputOffset() > 0 && IsObject(r.text) {
		if _, err := r.decoder.ReadValue(); errors.Is(err, io.EOF) {
			return nil
		}
	}
	return CheckObject(r.text)
}

// At reports whether the next value opens with a bracket or a brace.
func (r *Reader) At(opening byte) bool { return r.decoder.PeekKind() == syntax.Kind(opening) }

// Value returns the text of the next value.
func (r *Reader) Value() []byte {
	if r.err != nil {
		return nil
	}
	var value []byte
	value, r.err = r.decoder.ReadValue()
	end := r.decoder.InputOffset()
	return r.text[end-int64(len(value)) : end : end]
}

// Members yields the keys of an object, stopping at the value of each. It skips any other value.
func (r *Reader) Members() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for open := r.enter('{'); open && r.more('}'); {
			if key, ok := Unquote(r.Value()); !ok || !yield(key) {
				return
			}
		}
	}
}

// Elements yields the indexes of an array, stopping at each value. It skips any other value.
func (r *Reader) Elements() iter.Seq[int] {
	return func(yield func(int) bool) {
		for index, open := 0, r.enter('['); open && r.more(']'); index++ {
			if !yield(index) {
				return
			}
		}
	}
}

func (r *Reader) enter(opening syntax.Kind) bool {
	if r.err != nil || r.decoder.PeekKind() != opening {
		r.Value()
		return false
	}
	_, r.err = r.decoder.ReadToken()
	return true
}

func (r *Reader) more(closing syntax.Kind) bool {
	if r.err == nil && r.decoder.PeekKind() == closing {
		_, r.err = r.decoder.ReadToken()
		return false
	}
	return r.err == nil
}
