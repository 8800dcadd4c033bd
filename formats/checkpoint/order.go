package checkpoint

import (
	"bytes"
	"slices"
)

// sortNaturally sorts items by name, with runs of digits ordered by length and then by text, which is by value
// unless they have leading zeros.
func sortNaturally[T any](items []T, name func(T) string) {
	type keyed struct {
		key  []byte
		item T
	}
	size := 0
	for _, item := range items {
		size += len(name(item))
	}
	sorted, keys := make([]keyed, len(items)), make([]byte, 0, size+size/4)
	for i, item := range items {
		start := len(keys)
		keys = appendSortKey(keys, name(item))
		sorted[i] = keyed{keys[start:], item}
	}
	slices.SortFunc(sorted, func(a, b keyed) int { return bytes.Compare(a.key, b.key) })
	for i := range sorted {
		items[i] = sorted[i].item
	}
}

// sortNames sorts names naturally, in place, and returns them.
func sortNames(names []string) []string {
	sortNaturally(names, func(name string) string { return name })
	return names
}

// appendSortKey puts a zero and its length before each run of digits.
func appendSortKey(key []byte, name string) []byte {
	for start, end := 0, 0; start < len(name); start = end {
		isNumber := isDigit(name[start])
		for end < len(name) && isDigit(name[end]) == isNumber {
			end++
		}
		if isNumber {
			key = append(key, '0', byte(min(end-start, 255)))
		}
		key = append(key, name[start:end]...)
	}
	return key
}

func isDigit(character byte) bool { return '0' <= character && character <= '9' }
