package tokenizer

import "slices"

// merger applies merges to one word at a time, and keeps its working memory between words.
type merger struct {
	table   *mergeTable
	pending []merge // of each token with the next
	links   []link
	queue   mergeQueue
}

// link holds the positions of a token's current neighbours.
type link struct{ previous, next int32 }

// maxScanned is the longest word for which a linear scan is faster than a priority queue.
const maxScanned = 96

// apply merges tokens in place, lowest rank first and leftmost on a tie, and returns how many are left.
func (m *merger) apply(tokens []int32) int {
	if len(tokens) < 2 {
		return len(tokens)
	}
	m.pending = slices.Grow(m.pending[:0], len(tokens))[:len(tokens)]
	for position := range len(tokens) - 1 {
		m.pending[position] = m.table.get(tokens[position], tokens[position+1])
	}
	m.pending[len(tokens)-1] = noMerge
	if len(tokens) <= maxScanned {
		return m.applyByScan(tokens)
	}
	return m.applyByQueue(tokens)
}

func (m *merger) applyByScan(tokens []int32) int {
	pending := m.pending
	for {
		first := slices.Min(pending)
		if first == noMerge {
			return len(tokens)
		}
		position := 0
		for pending[position].rank() != first.rank() { // SentencePiece gives different merges one rank
			position++
		}
		result := pending[position].result()
		tokens = append(tokens[:position], tokens[position+1:]...)
		pending = append(pending[:position], pending[position+1:]...)
		tokens[position] = result
		if position > 0 {
			pending[position-1] = m.table.get(tokens[position-1], tokens[position])
		}
		if position+1 < len(tokens) {
			pending[position] = m.table.get(tokens[position], tokens[position+1])
		}
	}
}

// applyByQueue takes O(n log n) steps.
func (m *merger) applyByQueue(tokens []int32) int {
	count := int32(len(tokens))
	enqueue := func(position int32, merge merge) {
		m.pending[position] = merge
		if merge != noMerge {
			m.queue.push(merge.rank(), position)
		}
	}
	m.links = slices.Grow(m.links[:0], len(tokens))[:count]
	for position := range count {
		m.links[position] = link{position - 1, position + 1}
		enqueue(position, m.pending[position])
	}
	for len(m.queue) > 0 {
		rank, position := m.queue.pop()
		if m.pending[position].rank() != rank { // one of the pair has merged since it was queued
			continue
		}
		previous, absorbed := m.links[position].previous, m.links[position].next
		next := m.links[absorbed].next
		tokens[position], m.links[position].next = m.pending[position].result(), next
		m.pending[position], m.pending[absorbed] = noMerge, noMerge
		if previous >= 0 {
			enqueue(previous, m.table.get(tokens[previous], tokens[position]))
		}
		if next < count {
			m.links[next].previous = position
			enqueue(position, m.table.get(tokens[position], tokens[next]))
		}
	}
	left := 0
	for position := int32(0); position < count; position = m.links[position].next {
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
