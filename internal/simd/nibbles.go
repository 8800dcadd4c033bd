package simd

// The 4-bit kernels keep the earlier of two elements in a byte's high nibble.

// DecodeNibbles sets dst[i] to the F32 product of its code's entry and scales[i/size], and
// rounds it. size is a positive multiple of 32, and the last block may be short.
func (l Level) DecodeNibbles(dst []float32, codes []byte, codebook *[16]float32, scales []float32, size int, rounding Rounding) {
	codes, scales = codes[:(len(dst)+1)/2], scales[:blockCount(len(dst), size)]
	for block := l.decodeNibbles(dst, codes, codebook, scales[:len(dst)/size], size, int(rounding)); block < len(scales); block++ {
		table := *codebook
		for i := range table {
			table[i] *= scales[block]
		}
		l.RoundValues(table[:], rounding)
		for i := block * size; i < min((block+1)*size, len(dst)); i++ {
			dst[i] = table[codes[i/2]>>(4*(^i&1))&15]
		}
	}
}

// NibbleBlock is the length of the blocks that EncodeNibbles takes.
const NibbleBlock = 64

// Boundaries holds 15 ascending boundaries in the order of a binary search: the middle one at
// index 1, and the two that may follow index i at 2i and 2i+1. Index 0 is unused.
type Boundaries [16]float32

// NewBoundaries returns the F32 midpoints of an ascending codebook.
func NewBoundaries(codebook *[16]float32) *Boundaries {
	var tree Boundaries
	for width := 1; width < 16; width *= 2 {
		for i := range width {
			above := (2*i + 1) * 8 / width
			tree[width+i] = (codebook[above-1] + codebook[above]) / 2
		}
	}
	return &tree
}

// Code counts the boundaries that lie strictly below x. NaN is above all.
func (b *Boundaries) Code(x float32) byte {
	var node byte = 1
	for range 4 {
		var above byte
		if !(x <= b[node&15]) {
			above = 1
		}
		node = 2*node + above
	}
	return node & 15
}

// EncodeNibbles writes the code of value * (1/max(peak, floor)) for one whole block of values to each peak.
func (l Level) EncodeNibbles(codes []byte, values, peaks []float32, floor float32, boundaries *Boundaries) {
	codes, values = codes[:len(peaks)*NibbleBlock/2], values[:len(peaks)*NibbleBlock]
	for block := l.encodeNibbles(codes, values, peaks, floor, (*[16]float32)(boundaries)); block < len(peaks); block++ {
		reciprocal := 1 / max(peaks[block], floor)
		for i := block * NibbleBlock; i < (block+1)*NibbleBlock; i += 2 {
			codes[i/2] = boundaries.Code(values[i]*reciprocal)<<4 | boundaries.Code(values[i+1]*reciprocal)
		}
	}
}

// DecodeBytes sets dst[i] to codebook[codes[i]]*scale + offset, with two roundings.
func (l Level) DecodeBytes(dst []float32, codes []byte, codebook *[256]float32, scale, offset float32) {
	codes = codes[:len(dst)]
	for i := l.decodeBytes(dst, codes, codebook, scale, offset); i < len(dst); i++ {
		dst[i] = float32(codebook[codes[i]]*scale) + offset // the conversion forbids a fused multiply-add
	}
}
