package tokenizer

import (
	"math/rand/v2"

	"github.com/zeebo/xxh3"
)

// lookupBatch is how many tokens are hashed before any is looked up. Loading a file mostly waits for cache misses
// in the tables, and those of consecutive look-ups overlap.
const lookupBatch = 256

// vocabulary finds a token's id by a 96-bit hash of its spelling, in one cache line where a map takes three.
// The hash is seeded at random, and two of a million tokens share one with a chance of 1 in 10^17.
type vocabulary struct {
	slots      []vocabularySlot
	seed       uint64
	tokenCount int // without repeats
}

type vocabularySlot struct {
	high uint64 // 0 in a free slot
	low  uint32
	id   int32
}

// newVocabulary lets the last id of a repeated token count.
func newVocabulary(tokens *stringList, ids []int32) vocabulary {
	v := vocabulary{slots: make([]vocabularySlot, 2*len(ids)+1), seed: rand.Uint64()}
	var batch [lookupBatch]vocabularySlot
	for first := 0; first < len(ids); first += lookupBatch {
		entries := batch[:min(lookupBatch, len(ids)-first)]
		for i := range entries {
			entries[i] = v.hash(tokens.joined(first+i, 1))
			entries[i].id = ids[first+i]
		}
		for _, entry := range entries {
			slot := v.find(entry)
			if slot.high == 0 {
				v.tokenCount++
			}
			*slot = entry
		}
	}
	return v
}

func (v *vocabulary) hash(token []byte) vocabularySlot {
	hash := xxh3.Hash128Seed(token, v.seed)
	return vocabularySlot{high: hash.Hi | 1, low: uint32(hash.Lo)}
}

// find returns the slot of a hash, or else the free slot where it belongs.
func (v *vocabulary) find(hash vocabularySlot) *vocabularySlot {
	for index := slotIndex(hash.high, len(v.slots)); ; index = nextSlot(index, len(v.slots)) {
		if slot := &v.slots[index]; slot.high == hash.high && slot.low == hash.low || slot.high == 0 {
			return slot
		}
	}
}

func (v *vocabulary) idOfHash(hash vocabularySlot) int32 {
	if slot := v.find(hash); slot.high != 0 {
		return slot.id
	}
	return noToken
}

// id returns noToken for a spelling that is no token.
func (v *vocabulary) id(token []byte) int32 { return v.idOfHash(v.hash(token)) }
