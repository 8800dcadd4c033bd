package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

// unknownPenalty is how far an unknown character scores below the least likely token.
const unknownPenalty = 10

// unigram is what a Unigram model has in place of merges.
type unigram struct {
	scores       []float64 // log probabilities, by id
	unknownScore float64
	longest      int // token, in bytes
}

// readScoredTokens reads a Unigram vocabulary: a list of tokens with their scores, in the order of their ids.
func (s *modelSection) readScoredTokens(reader *jsontext.Reader) error {
	var tokens []string
	for index := range reader.Elements() {
		var token string
		var score float64
		if json.Unmarshal(reader.Value(), &[]any{&token, &score}) != nil {
			return fmt.Errorf("entry %d is not a token with its score", index)
		}
		tokens, s.scores = append(tokens, token), append(s.scores, score)
	}
	s.setTokens(tokens)
	return nil
}

func (m *model) setUnigram(section *modelSection) error {
	if section.unknownID == nil {
		return unsupported("a Unigram model without an unk_id")
	}
	m.unknownID = *section.unknownID
	if m.unknownID < 0 || int(m.unknownID) >= len(section.scores) {
		return errors.New("unk_id is not in the vocabulary")
	}
	m.unigram = &unigram{scores: section.scores, unknownScore: slices.Min(section.scores) - unknownPenalty}
	for id := range section.scores {
		m.unigram.longest = max(m.unigram.longest, len(section.tokens.joined(id, 1)))
	}
	return checkTokenLength(m.unigram.longest)
}

// segment is the last token of the best segmentation of a word up to some offset.
type segment struct {
	score  float64 // of the whole segmentation
	length int32   // 0 until a segmentation is found
	id     int32
}

// appendUnigram appends the tokens that spell a word with the highest sum of scores.
func (m *model) appendUnigram(ids []int32, word []byte) []int32 {
	best := m.viterbi(word)
	first := len(ids)
	for end := len(word); end > 0; {
		start, id := end-int(best[end].length), best[end].id
		for id == m.unknownID && start > 0 && best[start].id == m.unknownID {
			start -= int(best[start].length)
		}
		if spelling := word[start:end]; id == m.unknownID && m.id(spelling) == noToken && m.hasFallback(spelling) {
			for _, value := range slices.Backward(spelling) {
				ids = append(ids, m.fallbackIDs[value])
			}
		} else {
			ids = append(ids, id)
		}
		end = start
	}
	slices.Reverse(ids[first:])
	return ids
}

// viterbi returns the best segment that ends at each offset.
func (m *model) viterbi(word []byte) []segment {
	best := make([]segment, len(word)+1)
	for start, size := 0, 0; start < len(word); start += size {
		offer := func(end int, id int32, score float64) {
			if score += best[start].score; best[end].length == 0 || score > best[end].score {
				best[end] = segment{score: score, length: int32(end - start), id: id}
			}
		}
		_, size = utf8.DecodeRune(word[start:])
		for end := start + size; end <= min(len(word), start+m.unigram.longest); end++ {
			if id := m.id(word[start:end]); id != noToken {
				offer(end, id, m.unigram.scores[id])
			}
		}
		if m.id(word[start:start+size]) == noToken {
			offer(start+size, m.unknownID, m.unigram.unknownScore)
		}
	}
	return best
}
