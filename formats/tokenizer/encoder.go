package tokenizer

import (
	"slices"
	"strings"
)

// An encoder caches the ids of a bounded number of words, none very long. Common words come early in any text.
const (
	maxCachedWords     = 1 << 16
	maxCachedWordBytes = 24
)

// encoder gathers the ids of one text at a time.
type encoder struct {
	model   *model
	addText sink // takes normalized text without added tokens
	ids     []int32

	cache     map[string]span // each word's part of cachedIDs
	cachedIDs []int32

	spelling []byte
	merger   merger
}

type span struct{ start, end int32 }

func newEncoder(model *model, preTokenizers []preTokenizer) *encoder {
	e := &encoder{model: model, cache: map[string]span{}, merger: merger{table: &model.merges}}
	e.addText = func(piece string, _ bool) { e.addPiece(piece) }
	for _, stage := range slices.Backward(preTokenizers) {
		e.addText = stage(e.addText)
	}
	return e
}

func (e *encoder) addID(id int32) { e.ids = append(e.ids, id) }

func (e *encoder) addPiece(piece string) {
	if e.model.takesBytes || !e.model.keepsWordsApart {
		e.addWord(piece)
		return
	}
	for piece != "" {
		end, letters := len(piece), strings.TrimLeft(piece, wordMark)
		if next := strings.Index(letters, wordMark); next >= 0 {
			end -= len(letters) - next
		}
		e.addWord(piece[:end])
		piece = piece[end:]
	}
}

func (e *encoder) addWord(word string) {
	if earlier, found := e.cache[word]; found {
		e.ids = append(e.ids, e.cachedIDs[earlier.start:earlier.end]...)
		return
	}
	start := len(e.ids)
	e.addNewWord(word)
	if len(e.cache) < maxCachedWords && len(word) <= maxCachedWordBytes {
		first := len(e.cachedIDs)
		e.cachedIDs = append(e.cachedIDs, e.ids[start:]...)
		e.cache[strings.Clone(word)] = span{int32(first), int32(len(e.cachedIDs))}
	}
}

func (e *encoder) addNewWord(word string) {
	if e.model.unigram != nil {
		e.ids = e.model.appendUnigram(e.ids, e.spell(word))
		return
	}
	if e.model.ignoreMerges {
		if whole := e.model.id(e.spell(word)); whole != noToken {
			e.addID(whole)
			return
		}
	}
	start := 0
	if e.model.takesBytes {
		for end := 1; end < len(word); end++ {
			if !e.model.joins[word[end-1]][word[end]] {
				e.addMerged(word[start:end])
				start = end
			}
		}
	}
	e.addMerged(word[start:])
}

func (e *encoder) addMerged(word string) {
	start := len(e.ids)
	e.ids = e.model.appendCharacters(e.ids, e.spell(word))
	e.ids = e.ids[:start+e.merger.apply(e.ids[start:])]
}

// spell returns a word as the vocabulary writes it, valid until the next call.
func (e *encoder) spell(word string) []byte {
	if e.model.takesBytes {
		e.spelling = appendByteLevel(e.spelling[:0], word)
	} else {
		e.spelling = append(e.spelling[:0], word...)
	}
	return e.spelling
}
