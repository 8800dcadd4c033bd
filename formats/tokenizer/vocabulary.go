package tokenizer

import (
	"bytes"
	"hash/maphash"
	"slices"
)

// spellings is a list of strings that lie end to end, which spares an allocation for each.
type spellings struct {
	text []byte
	ends []int32
}

func (s *spellings) add(spelling []byte) {
	s.text = append(roomFor(s.text, len(spelling)), spelling...)
	s.ends = append(roomFor(s.ends, 1), int32(len(s.text)))
}

// roomFor doubles a slice that is too full, where append would grow a large one in many small steps.
func roomFor[T any](items []T, count int) []T {
	if cap(items)-len(items) < count {
		return slices.Grow(items, len(items)+count)
	}
	return items
}

// joined returns count strings from the first on, as one.
func (s *spellings) joined(first, count int) []byte {
	var start int32
	if first > 0 {
		start = s.ends[first-1]
	}
	return s.text[start:s.ends[first+count-1]]
}

// vocabulary finds a token's id by its spelling. It is a fraction of a map's size, and loading a file is mostly
// waiting for this table's memory.
type vocabulary struct {
	tokens spellings
	ids    []int32 // of tokens
	size   int     // the number of distinct tokens
	slots  []int32 // 1 + a position in tokens, or 0 in a free slot
	seed   maphash.Seed
}

func (v *vocabulary) add(token []byte, id int32) {
	v.tokens.add(token)
	v.ids = append(roomFor(v.ids, 1), id)
}

// index ends the adding. Of a repeated token, the last id counts.
func (v *vocabulary) index() {
	v.slots, v.seed = make([]int32, 3*len(v.ids)+1), maphash.MakeSeed()
	for position := range v.ids {
		slot := v.find(v.tokens.joined(position, 1))
		if *slot == 0 {
			v.size++
		}
		*slot = int32(position + 1)
	}
}

// find returns the slot that a token has, or else the one that it would get.
func (v *vocabulary) find(token []byte) *int32 {
	index := scale(maphash.Bytes(v.seed, token), len(v.slots))
	for v.slots[index] != 0 && !bytes.Equal(v.tokens.joined(int(v.slots[index]-1), 1), token) {
		index = following(index, len(v.slots))
	}
	return &v.slots[index]
}

// id returns noToken for a spelling that is no token.
func (v *vocabulary) id(token []byte) int32 {
	if slot := *v.find(token); slot != 0 {
		return v.ids[slot-1]
	}
	return noToken
}
