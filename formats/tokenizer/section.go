package tokenizer

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

// modelSection is the "model" of a file as it is written. Its members may come in any order.
type modelSection struct {
	isPresent, hasMerges                    bool
	kind, prefix, suffix                    string
	unknown                                 *string
	dropout                                 float64
	byteFallback, fuseUnknown, ignoreMerges bool

	tokens spellings
	ids    []int32   // of tokens
	merges spellings // the left and the right part of each
}

func (s *modelSection) read(reader *jsontext.Reader) error {
	s.isPresent = reader.At('{')
	return decodeMembers(reader, map[string]any{
		"type": &s.kind, "vocab": s.readVocabulary, "merges": s.readMerges, "unk_token": &s.unknown, "dropout": &s.dropout,
		"continuing_subword_prefix": &s.prefix, "end_of_word_suffix": &s.suffix,
		"fuse_unk": &s.fuseUnknown, "byte_fallback": &s.byteFallback, "ignore_merges": &s.ignoreMerges,
	})
}

func (s *modelSection) readVocabulary(reader *jsontext.Reader) error {
	for token := range reader.Members() {
		value := reader.Value()
		id, err := strconv.ParseUint(string(value), 10, 31)
		if err != nil {
			return fmt.Errorf("token %q has the invalid id %.40q", token, value)
		}
		s.tokens.add(token)
		s.ids = append(roomFor(s.ids, 1), int32(id))
	}
	return nil
}

// readMerges takes each merge as "a b" or as ["a", "b"].
func (s *modelSection) readMerges(reader *jsontext.Reader) error {
	s.hasMerges = reader.At('[')
	for index := range reader.Elements() {
		var isPair bool
		if reader.At('[') {
			isPair = s.readMergeList(reader)
		} else {
			isPair = s.addMergeLine(reader.Value())
		}
		if !isPair {
			return fmt.Errorf("merge %d is not a pair of tokens", index)
		}
	}
	return nil
}

func (s *modelSection) readMergeList(reader *jsontext.Reader) (isPair bool) {
	for index := range reader.Elements() {
		part, isString := jsontext.Unquote(reader.Value())
		if !isString {
			return false
		}
		s.merges.add(part)
		isPair = index == 1
	}
	return isPair
}

func (s *modelSection) addMergeLine(value []byte) (isPair bool) {
	line, _ := jsontext.Unquote(value)
	if bytes.HasPrefix(line, []byte("#version")) {
		return true
	}
	left, right, found := bytes.Cut(line, []byte(" "))
	s.merges.add(left)
	s.merges.add(right)
	return found && bytes.IndexByte(right, ' ') < 0
}

func (s *modelSection) check() error {
	switch {
	case !s.isPresent:
		return errors.New("there is no model; this is not a tokenizer.json")
	case s.kind == "" && !s.hasMerges: // early files name no type
		return unsupported("a model other than BPE")
	case s.kind != "" && s.kind != "BPE":
		return unsupported("model %q", s.kind)
	case s.dropout != 0:
		return unsupported("BPE dropout")
	case s.prefix != "" || s.suffix != "":
		return unsupported("a subword prefix or end-of-word suffix")
	case len(s.ids) == 0:
		return errors.New("the vocabulary is missing or empty")
	case !s.hasMerges:
		return errors.New("merges is missing or not a list")
	}
	return nil
}
