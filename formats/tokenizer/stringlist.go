package tokenizer

import "slices"

// stringList is a list of strings in one buffer, which avoids an allocation for each.
type stringList struct {
	text []byte
	ends []int32
}

func (s *stringList) add(item []byte) {
	s.text = append(roomFor(s.text, len(item)), item...)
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
func (s *stringList) joined(first, count int) []byte {
	var start int32
	if first > 0 {
		start = s.ends[first-1]
	}
	return s.text[start:s.ends[first+count-1]]
}
