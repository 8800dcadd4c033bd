package tokenizer

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"strconv"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

// modelSection is the "model" of a file as it is written. Its members may come in any order.
type modelSection struct {
	isPresent, hasMerges bool
	kind                 string
	bpeOptions

	tokens stringList
	ids    []int32    // of tokens
	merges stringList // the left and the right part of each
	ranks  []int32    // of the merges; nil if they rank in their order

	// Only a Unigram model has these.
	scores        []float64
	unknownID     *int32
	sumsInFloat32 bool
}

type bpeOptions struct {
	prefix, suffix                          string
	unknown                                 *string
	dropout                                 float64
	byteFallback, fuseUnknown, ignoreMerges bool
}

func (s *modelSection) read(reader *jsontext.Reader) error {
	s.isPresent = reader.At('{')
	return decodeMembers(reader, map[string]any{
		"type": &s.kind, "vocab": s.readVocabulary, "merges": s.readMerges, "unk_token": &s.unknown,
		"dropout":                   &s.dropout,
		"continuing_subword_prefix": &s.prefix, "end_of_word_suffix": &s.suffix,
		"unk_id": &s.unknownID, "fuse_unk": &s.fuseUnknown, "byte_fallback": &s.byteFallback,
		"ignore_merges": &s.ignoreMerges,
	})
}

func (s *modelSection) readVocabulary(reader *jsontext.Reader) error {
	if reader.At('[') {
		return s.readScoredTokens(reader)
	}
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
			line, _ := jsontext.Unquote(reader.Value())
			isPair = s.addMergeLine(line)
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

func (s *modelSection) addMergeLine(line []byte) (isPair bool) {
	if bytes.HasPrefix(line, []byte("#version")) {
		return true
	}
	left, right, found := bytes.Cut(line, []byte(" "))
	s.merges.add(left)
	s.merges.add(right)
	return found && bytes.IndexByte(right, ' ') < 0
}

func (s *modelSection) readVocabJSON(content []byte) error {
	s.isPresent = true
	reader := jsontext.NewReader(content)
	err := s.readVocabulary(reader)
	return cmp.Or(reader.Finish(), err)
}

func (s *modelSection) readMergesText(content []byte) error {
	s.hasMerges = true
	number := 0
	for line := range bytes.Lines(content) {
		number++
		if line = bytes.TrimRight(line, "\r\n"); len(line) > 0 && !s.addMergeLine(line) {
			return fmt.Errorf("line %d is not a pair of tokens", number)
		}
	}
	return nil
}

// setTokens takes a vocabulary in the order of its ids.
func (s *modelSection) setTokens(tokens []string) {
	s.isPresent = true
	for id, token := range tokens {
		s.tokens.add([]byte(token))
		s.ids = append(s.ids, int32(id))
	}
}

// checkTokenLength bounds the work of deriveMerges and viterbi, which is quadratic in the length of a token.
func checkTokenLength(length int) error {
	const maxTokenBytes = 2048
	if length > maxTokenBytes {
		return unsupported("a token of more than %d bytes", maxTokenBytes)
	}
	return nil
}

// rankedToken is a token that BPE can make. Of the possible merges, the leftmost of the lowest rank is applied first.
type rankedToken struct {
	text string
	rank int32
}

// deriveMerges is for the formats that store no merges: any two tokens that spell a third merge, at its rank.
func (s *modelSection) deriveMerges(tokens []rankedToken) error {
	s.hasMerges = true
	isToken := make(map[string]bool, len(tokens))
	for _, token := range tokens {
		isToken[token.text] = true
	}
	for _, token := range tokens {
		if err := checkTokenLength(len(token.text)); err != nil {
			return err
		}
		for cut := range token.text {
			if left, right := token.text[:cut], token.text[cut:]; cut > 0 && isToken[left] && isToken[right] {
				s.merges.add([]byte(left))
				s.merges.add([]byte(right))
				s.ranks = append(s.ranks, token.rank)
			}
		}
	}
	return nil
}

func (s *modelSection) check() error {
	switch {
	case !s.isPresent:
		return errors.New("there is no model; this is not a tokenizer.json")
	case s.scores != nil:
		return nil
	case s.kind == "" && !s.hasMerges: // early files name no type
		return unsupported("a model other than BPE or Unigram")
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
