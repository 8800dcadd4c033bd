package simd

import (
	"math"
	"slices"
)

// Search finds the nearest entry of a codebook without a branch. Floats that share their top
// 16 bits span at most one boundary between entries, so those bits leave one comparison to make.
type Search struct {
	lowest     [1 << 16]byte // the least code among floats with these top bits
	boundaries [256]float32  // between each code and the next
	// tree serves the vector kernels, for a codebook of 16. It holds the boundaries in the order of a
	// binary search: the middle one at index 1, and the two that may follow index i at 2i and 2i+1.
	tree [16]float32
}

// NewSearch indexes an ascending codebook of at most 256 entries, whose midpoints differ in their top 16 bits.
func NewSearch(codebook []float32) *Search {
	s, last := new(Search), len(codebook)-1
	for code := range last {
		s.boundaries[code] = (codebook[code] + codebook[code+1]) / 2
	}
	s.boundaries[last] = float32(math.Inf(1))
	for top := range uint32(len(s.lowest)) {
		least, code := math.Float32frombits(top<<16), last
		if other := math.Float32frombits(top<<16 | 0xFFFF); other < least {
			least = other
		}
		if least == least {
			code, _ = slices.BinarySearch(s.boundaries[:last], least)
		}
		s.lowest[top] = byte(code)
	}
	for width := 1; width < len(s.tree); width *= 2 {
		for i := range width {
			s.tree[width+i] = s.boundaries[(2*i+1)*8/width-1]
		}
	}
	return s
}

// Code counts the F32 midpoints that lie strictly below x, so a tie takes the lower entry.
// A NaN that comes of arithmetic takes the last.
func (s *Search) Code(x float32) byte {
	code := s.lowest[math.Float32bits(x)>>16]
	var above byte
	if x > s.boundaries[code] {
		above = 1
	}
	return code + above
}
