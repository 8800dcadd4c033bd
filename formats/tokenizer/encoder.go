package tokenizer

import "strings"

// maxRemembered bounds the words that one encoding remembers. Common words come early in any text.
const maxRemembered = 1 << 17

// encoder gathers the ids of one text.
type encoder struct {
	model *bpe
	ids   []int32
	seen  map[string]span // where in ids each word was first encoded

	// Scratch space for one word.
	spelling []byte
	links    []link
	queue    mergeQueue
}

type span struct{ start, end int }

// link holds the positions of a token's living neighbours.
type link struct{ previous, next int32 }

func newEncoder(model *bpe, textBytes int) *encoder {
	return &encoder{model: model, ids: make([]int32, 0, textBytes/3), seen: map[string]span{}}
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
	if earlier, found := e.seen[word]; found {
		e.ids = append(e.ids, e.ids[earlier.start:earlier.end]...)
		return
	}
	if e.model.takesBytes {
		e.spelling = appendByteLevel(e.spelling[:0], word)
	} else {
		e.spelling = append(e.spelling[:0], word...)
	}
	start, whole := len(e.ids), int32(noToken)
	if e.model.ignoreMerges {
		whole = e.model.id(string(e.spelling))
	}
	if whole != noToken {
		e.addID(whole)
	} else {
		e.ids = e.model.appendCharacters(e.ids, e.spelling)
		e.ids = e.ids[:start+e.merge(e.ids[start:])]
	}
	if len(e.seen) < maxRemembered {
		e.seen[word] = span{start, len(e.ids)}
	}
}

// merge applies the model's merges to tokens in place, lowest rank first and leftmost on a tie, and returns
// how many are left. It takes O(n log n) steps.
func (e *encoder) merge(tokens []int32) int {
	count := int32(len(tokens))
	e.links = e.links[:0]
	for position := range count {
		e.links = append(e.links, link{position - 1, position + 1})
	}
	rankAt := func(position int32) (rank int32, found bool) {
		if position >= 0 && tokens[position] != noToken && e.links[position].next < count {
			rank, found = e.model.ranks[pair{tokens[position], tokens[e.links[position].next]}]
		}
		return rank, found
	}
	offer := func(position int32) {
		if rank, found := rankAt(position); found {
			e.queue.push(rank, position)
		}
	}
	for position := range count - 1 {
		offer(position)
	}
	for len(e.queue) > 0 {
		offered, position := e.queue.pop()
		// As in the reference, an offer stands while the pair at its position still makes the same token.
		if rank, found := rankAt(position); !found || e.model.results[rank] != e.model.results[offered] {
			continue
		}
		absorbed := e.links[position].next
		tokens[position], tokens[absorbed] = e.model.results[offered], noToken
		next := e.links[absorbed].next
		if e.links[position].next = next; next < count {
			e.links[next].previous = position
		}
		offer(e.links[position].previous)
		offer(position)
	}
	left := 0
	for position := int32(0); position < count; position = e.links[position].next {
		tokens[left] = tokens[position]
		left++
	}
	return left
}

// mergeQueue is a binary min-heap of rank<<32 | position. container/heap would allocate for every entry.
type mergeQueue []int64

func (q *mergeQueue) push(rank, position int32) {
	heap := append(*q, int64(rank)<<32|int64(position))
	for child := len(heap) - 1; child > 0 && heap[child] < heap[(child-1)/2]; child = (child - 1) / 2 {
		heap[child], heap[(child-1)/2] = heap[(child-1)/2], heap[child]
	}
	*q = heap
}

func (q *mergeQueue) pop() (rank, position int32) {
	heap, last := *q, len(*q)-1
	top := heap[0]
	heap[0], *q = heap[last], heap[:last]
	for parent, child := 0, 1; child < last; parent, child = child, 2*child+1 {
		if child+1 < last && heap[child+1] < heap[child] {
			child++
		}
		if heap[parent] <= heap[child] {
			break
		}
		heap[parent], heap[child] = heap[child], heap[parent]
	}
	return int32(top >> 32), int32(top)
}
