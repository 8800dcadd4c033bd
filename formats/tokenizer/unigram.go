package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

// unknownPenalty is how far an unknown character scores below the least likely token.
const unknownPenalty = 10

// maxFloat32Sum is the score beyond which SentencePiece measures scores from the current offset, to keep their digits.
const maxFloat32Sum = 1e5

// unigram is what a Unigram model has in place of merges.
type unigram struct {
	scores       []float64 // log probabilities, by id; -Inf for a token that is never chosen
	unknownScore float64
	longest      int // token, in bytes
	// sumsInFloat32 rounds as SentencePiece does, which decides between segmentations of nearly equal score.
	sumsInFloat32 bool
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
	m.unigram = &unigram{scores: section.scores, sumsInFloat32: section.sumsInFloat32}
	lowest := math.MaxFloat32
	for id, score := range section.scores {
		m.unigram.longest = max(m.unigram.longest, len(section.tokens.joined(id, 1)))
		if !math.IsInf(score, -1) {
			lowest = min(lowest, score)
		}
	}
	m.unigram.unknownScore = m.unigram.round(lowest - unknownPenalty)
	return checkTokenLength(m.unigram.longest)
}

func (u *unigram) round(score float64) float64 {
	if u.sumsInFloat32 {
		return float64(float32(score))
	}
	return score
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
			score = m.unigram.round(score + best[start].score)
			if best[end].length == 0 || score > best[end].score {
				best[end] = segment{score: score, length: int32(end - start), id: id}
			}
		}
		if base := best[start].score; m.unigram.sumsInFloat32 && math.Abs(base) > maxFloat32Sum {
			for end := start; end <= min(len(word), start+m.unigram.longest); end++ {
				best[end].score = m.unigram.round(best[end].score - base)
			}
		}
		_, size = utf8.DecodeRune(word[start:])
		for end := start + size; end <= min(len(word), start+m.unigram.longest); end++ {
			if id := m.id(word[start:end]); id != noToken {
				offer(end, id, m.unigram.scores[id])
			}
		}
		if id := m.id(word[start : start+size]); id == noToken || math.IsInf(m.unigram.scores[id], -1) {
			offer(start+size, m.unknownID, m.unigram.unknownScore)
		}
	}
	return best
}
