package tokenizer

import (
	"bytes"
	"fmt"
	"unicode/utf8"
)

const (
	noToken  = -1
	wordMark = "\u2581" // SentencePiece's stand-in for a space
)

// model splits a word into tokens, by byte-pair encoding unless it has unigram scores.
type model struct {
	vocabulary
	commonIDs    [alphabetEnd]int32 // of the characters that include the byte-level alphabet
	fallbackIDs  [256]int32         // of <0xHH>; all noToken without byte_fallback
	unknownID    int32
	unigram      *unigram
	merges       mergeTable
	fuseUnknown  bool
	ignoreMerges bool
	takesBytes   bool // pieces arrive as raw bytes, not yet in the byte-level alphabet
	// keepsWordsApart says that no merge joins a word mark to a word before it. A text that arrives as one
	// piece can then be encoded word by word, with the same result.
	keepsWordsApart bool
	// joins[a][b] says whether a token can span the raw bytes a and b. Where none can, a long word is cut.
	joins [256][256]bool
}

func newModel(section *modelSection) (*model, error) {
	if err := section.check(); err != nil {
		return nil, err
	}
	m := &model{fuseUnknown: section.fuseUnknown, ignoreMerges: section.ignoreMerges}
	if err := m.setVocabulary(section); err != nil {
		return nil, err
	}
	if section.scores != nil {
		return m, m.setUnigram(section)
	}
	return m, m.setMerges(section)
}

func (m *model) setVocabulary(section *modelSection) error {
	m.vocabulary = newVocabulary(&section.tokens, section.ids)
	for character := range m.commonIDs {
		m.commonIDs[character] = m.id(utf8.AppendRune(nil, rune(character)))
	}
	dropsNothing := true
	for value := range m.fallbackIDs {
		m.fallbackIDs[value] = noToken
		if section.byteFallback {
			m.fallbackIDs[value] = m.id(fmt.Appendf(nil, "<0x%02X>", value))
		}
		dropsNothing = dropsNothing && m.fallbackIDs[value] != noToken
	}
	m.unknownID = noToken
	if unknown := section.unknown; unknown != nil {
		m.unknownID = m.id([]byte(*unknown))
		if m.unknownID == noToken && !dropsNothing {
			return fmt.Errorf("unk_token %q is not in the vocabulary", *unknown)
		}
		dropsNothing = true
	}
	// A dropped character would make neighbours of two word marks.
	m.keepsWordsApart = dropsNothing && !m.ignoreMerges && section.scores == nil && m.id([]byte(wordMark)) != noToken
	return nil
}

func (m *model) setMerges(section *modelSection) error {
	count := len(section.merges.ends) / 2
	m.merges = newMergeTable(count)
	for first := 0; first < count; first += lookupBatch {
		if err := m.addMerges(section, first, min(lookupBatch, count-first)); err != nil {
			return err
		}
	}
	// A byte without a token of its own is dropped or replaced, which changes what its neighbours meet.
	for value, character := range byteCharacters {
		if m.commonIDs[character] == noToken {
			for other := range m.joins {
				m.joins[value][other], m.joins[other][value] = true, true
			}
		}
	}
	return nil
}

// addMerges adds at most lookupBatch merges, from the first rank on.
func (m *model) addMerges(section *modelSection, first, count int) error {
	parts := &section.merges
	var batch [lookupBatch]struct{ left, right, result vocabularySlot }
	merges := batch[:count]
	for i := range merges {
		merge, at := &merges[i], 2*(first+i)
		left, right := parts.joined(at, 1), parts.joined(at+1, 1)
		merge.left, merge.right, merge.result = m.hash(left), m.hash(right), m.hash(parts.joined(at, 2))
		m.noteJoin(left, right)
	}
	for i := range merges {
		merge := &merges[i]
		merge.left.id, merge.right.id = m.idOfHash(merge.left), m.idOfHash(merge.right)
		merge.result.id = m.idOfHash(merge.result)
	}
	for i, merge := range merges {
		if at := 2 * (first + i); min(merge.left.id, merge.right.id, merge.result.id) == noToken {
			return fmt.Errorf("the merge of %q and %q uses a token that is not in the vocabulary",
				parts.joined(at, 1), parts.joined(at+1, 1))
		}
		rank := int32(first + i)
		if section.ranks != nil {
			rank = section.ranks[rank]
		}
		m.merges.put(merge.left.id, merge.right.id, newMerge(rank, merge.result.id))
	}
	return nil
}

func (m *model) noteJoin(left, right []byte) {
	last, _ := utf8.DecodeLastRune(left)
	first, _ := utf8.DecodeRune(right)
	if int(max(last, first)) < len(characterBytes) {
		m.joins[characterBytes[last]][characterBytes[first]] = true
	}
	if bytes.HasPrefix(right, []byte(wordMark)) && !bytes.HasSuffix(left, []byte(wordMark)) {
		m.keepsWordsApart = false
	}
}

// appendCharacters appends the tokens that a word starts as, before any merge.
func (m *model) appendCharacters(ids []int32, word []byte) []int32 {
	// Hugging Face tokenizers holds an unknown token back until the next known character, even past fallback bytes.
	unknownHeld := false
	for len(word) > 0 {
		character, size := utf8.DecodeRune(word)
		encoded := word[:size]
		word = word[size:]
		var id int32
		if int(character) < len(m.commonIDs) {
			id = m.commonIDs[character]
		} else {
			id = m.id(encoded)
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
		unknownHeld = id == noToken && m.unknownID != noToken
		if id != noToken {
			ids = append(ids, id)
		}
	}
	if unknownHeld {
		ids = append(ids, m.unknownID)
	}
	return ids
}

func (m *model) hasFallback(encoded []byte) bool {
	for _, value := range encoded {
		if m.fallbackIDs[value] == noToken {
			return false
		}
	}
	return true
}
