package tokenizer

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

const (
	noToken  = -1
	wordMark = "\u2581" // SentencePiece's stand-in for a space
)

// bpe is a byte-pair-encoding model.
type bpe struct {
	vocabulary   map[string]int32
	commonIDs    [0x180]int32 // of the characters that include the byte-level alphabet
	fallbackIDs  [256]int32   // of <0xHH>; all noToken without byte_fallback
	unknownID    int32
	ranks        map[pair]int32
	results      []int32 // the token that each rank's merge makes
	fuseUnknown  bool
	ignoreMerges bool
	takesBytes   bool // pieces arrive as raw bytes, not yet in the byte-level alphabet
	// keepsWordsApart says that no merge joins a word mark to a word before it. A text that arrives as one
	// piece can then be encoded word by word, with the same result.
	keepsWordsApart bool
}

type pair struct{ left, right int32 }

func parseModel(text []byte) (*bpe, error) {
	if !jsontext.IsObject(text) {
		return nil, errors.New("there is no model; this is not a tokenizer.json")
	}
	var (
		model                = &bpe{}
		kind, prefix, suffix string
		unknown              *string
		dropout              float64
		byteFallback         bool
		vocabulary, merges   []byte
	)
	err := decodeMembers(text, map[string]any{
		"type": &kind, "vocab": &vocabulary, "merges": &merges, "unk_token": &unknown, "dropout": &dropout,
		"continuing_subword_prefix": &prefix, "end_of_word_suffix": &suffix,
		"fuse_unk": &model.fuseUnknown, "byte_fallback": &byteFallback, "ignore_merges": &model.ignoreMerges,
	})
	switch {
	case err != nil:
		return nil, fmt.Errorf("model: %w", err)
	case kind == "" && merges == nil: // early files name no type
		return nil, unsupported("a model other than BPE")
	case kind != "" && kind != "BPE":
		return nil, unsupported("model %q", kind)
	case dropout != 0:
		return nil, unsupported("BPE dropout")
	case prefix != "" || suffix != "":
		return nil, unsupported("a subword prefix or end-of-word suffix")
	}
	if err := model.readVocabulary(vocabulary, unknown, byteFallback); err != nil {
		return nil, err
	}
	return model, model.readMerges(merges)
}

func (m *bpe) readVocabulary(object []byte, unknown *string, byteFallback bool) error {
	m.vocabulary = map[string]int32{}
	for token, value := range jsontext.Members(object) {
		id, err := strconv.ParseUint(string(value), 10, 31)
		if err != nil {
			return fmt.Errorf("token %q has the invalid id %.40q", token, value)
		}
		m.vocabulary[token] = int32(id)
	}
	if len(m.vocabulary) == 0 {
		return errors.New("the vocabulary is missing or empty")
	}
	for character := range m.commonIDs {
		m.commonIDs[character] = m.id(string(rune(character)))
	}
	dropsNothing := true
	for value := range m.fallbackIDs {
		m.fallbackIDs[value] = noToken
		if byteFallback {
			m.fallbackIDs[value] = m.id(fmt.Sprintf("<0x%02X>", value))
		}
		dropsNothing = dropsNothing && m.fallbackIDs[value] != noToken
	}
	if m.unknownID = noToken; unknown != nil {
		if m.unknownID = m.id(*unknown); m.unknownID == noToken && !dropsNothing {
			return fmt.Errorf("unk_token %q is not in the vocabulary", *unknown)
		}
		dropsNothing = true
	}
	// A dropped character would make neighbours of two word marks.
	m.keepsWordsApart = dropsNothing && !m.ignoreMerges && m.id(wordMark) != noToken
	return nil
}

func (m *bpe) readMerges(array []byte) error {
	if !jsontext.IsArray(array) {
		return errors.New("merges is missing or not a list")
	}
	m.ranks = make(map[pair]int32, len(m.vocabulary))
	for merge := range jsontext.Elements(array) {
		if line, _ := jsontext.String(merge); strings.HasPrefix(line, "#version") {
			continue
		}
		left, right, ok := parseMerge(merge)
		if !ok {
			return fmt.Errorf("merge %d is not a pair of tokens", len(m.results))
		}
		parts, result := pair{m.id(left), m.id(right)}, m.id(left+right)
		if parts.left == noToken || parts.right == noToken || result == noToken {
			return fmt.Errorf("the merge of %q and %q uses a token that is not in the vocabulary", left, right)
		}
		m.ranks[parts] = int32(len(m.results))
		m.results = append(m.results, result)
		if strings.HasPrefix(right, wordMark) && !strings.HasSuffix(left, wordMark) {
			m.keepsWordsApart = false
		}
	}
	return nil
}

// parseMerge reads "a b" or ["a", "b"].
func parseMerge(merge []byte) (left, right string, ok bool) {
	if line, isString := jsontext.String(merge); isString {
		left, right, ok = strings.Cut(line, " ")
		return left, right, ok && !strings.Contains(right, " ")
	}
	count := 0
	for element := range jsontext.Elements(merge) {
		left = right
		if right, ok = jsontext.String(element); !ok {
			break
		}
		count++
	}
	return left, right, ok && count == 2
}

func (m *bpe) id(token string) int32 {
	if id, found := m.vocabulary[token]; found {
		return id
	}
	return noToken
}

// appendCharacters appends the tokens that a word starts as, before any merge.
func (m *bpe) appendCharacters(ids []int32, word []byte) []int32 {
	// The reference holds an unknown token back until the next known character, even past fallback bytes.
	unknownHeld := false
	for len(word) > 0 {
		character, size := utf8.DecodeRune(word)
		encoded := word[:size]
		word = word[size:]
		var id int32
		if int(character) < len(m.commonIDs) {
			id = m.commonIDs[character]
		} else {
			id = m.id(string(encoded))
		}
		if id == noToken && m.hasFallback(encoded) {
			for _, value := range encoded {
				ids = append(ids, m.fallbackIDs[value])
			}
			continue
		}
		if unknownHeld && (id != noToken || !m.fuseUnknown) {
			ids = append(ids, m.unknownID)
		}
		if unknownHeld = id == noToken && m.unknownID != noToken; id != noToken {
			ids = append(ids, id)
		}
	}
	if unknownHeld {
		ids = append(ids, m.unknownID)
	}
	return ids
}

func (m *bpe) hasFallback(encoded []byte) bool {
	for _, value := range encoded {
		if m.fallbackIDs[value] == noToken {
			return false
		}
	}
	return true
}
