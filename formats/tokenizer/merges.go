package tokenizer

import (
	"math"
	"math/bits"
	"math/rand/v2"
)

// merge is rank<<32 | the token that it makes, so the least is the first to apply.
type merge int64

const noMerge merge = math.MaxInt64

func newMerge(rank, result int32) merge { return merge(rank)<<32 | merge(result) }

func (m merge) rank() int32   { return int32(m >> 32) }
func (m merge) result() int32 { return int32(m) }

// mergeTable finds the merge of two tokens. Encoding is mostly such look-ups, and open addressing answers one
// from a single cache line, where a map takes several.
type mergeTable struct {
	slots []mergeSlot
	// filter is a Bloom filter of the pairs. It fits the cache, and rules out most pairs that have no merge.
	filter     []uint64
	multiplier uint64 // random, so that no file can be made to cause hash collisions
}

type mergeSlot struct {
	pair  uint64 // 0 in a free slot
	merge merge
}

func newMergeTable(count int) mergeTable {
	return mergeTable{
		slots: make([]mergeSlot, count+count/2+1), filter: make([]uint64, count/6+1), multiplier: rand.Uint64() | 1,
	}
}

func (t *mergeTable) put(left, right int32, merge merge) {
	pair, hash := t.hash(left, right)
	t.filter[slotIndex(hash, len(t.filter))] |= filterBits(hash)
	*t.find(pair, hash) = mergeSlot{pair, merge}
}

func (t *mergeTable) get(left, right int32) merge {
	pair, hash := t.hash(left, right)
	if wanted := filterBits(hash); t.filter[slotIndex(hash, len(t.filter))]&wanted == wanted {
		if slot := t.find(pair, hash); slot.pair == pair {
			return slot.merge
		}
	}
	return noMerge
}

func (t *mergeTable) hash(left, right int32) (pair, hash uint64) {
	pair = 1<<63 | uint64(left)<<32 | uint64(right)
	high, low := bits.Mul64(pair, t.multiplier)
	return pair, (high ^ low) * t.multiplier
}

// find returns the slot of a pair, or else the free slot where it belongs.
func (t *mergeTable) find(pair, hash uint64) *mergeSlot {
	index := slotIndex(hash, len(t.slots))
	for t.slots[index].pair != pair && t.slots[index].pair != 0 {
		index = nextSlot(index, len(t.slots))
	}
	return &t.slots[index]
}

func filterBits(hash uint64) uint64 { return 1<<(hash>>20&63) | 1<<(hash>>26&63) }

// slotIndex maps a hash to an index below slots.
func slotIndex(hash uint64, slots int) int {
	index, _ := bits.Mul64(hash, uint64(slots))
	return int(index)
}

func nextSlot(index, slots int) int {
	if index+1 == slots {
		return 0
	}
	return index + 1
}
