package simd

// Except in DecodeLowNibbles, the 4-bit kernels keep the earlier of two elements in a byte's high nibble.

// DecodeNibbles sets dst[i] to the F32 product of its code's entry and scales[i/size], and
// rounds it. size is a positive multiple of 32, and the last block may be short.
func (l Level) DecodeNibbles(
	dst []float32, codes []byte, codebook *[16]float32, scales []float32, size int, rounding Rounding,
) {
	codes, scales = codes[:(len(dst)+1)/2], scales[:blockCount(len(dst), size)]
	done := l.decodeNibbles(dst, codes, codebook, scales[:len(dst)/size], size, int(rounding))
	for block := done; block < len(scales); block++ {
		table := *codebook
		for i := range table {
			table[i] *= scales[block]
		}
		l.RoundValues(table[:], rounding)
		values := dst[block*size : min((block+1)*size, len(dst))]
		for i, pair := range codes[block*size/2:][:len(values)/2] {
			values[2*i], values[2*i+1] = table[pair>>4], table[pair&15]
		}
		if len(values)%2 == 1 {
			values[len(values)-1] = table[codes[len(codes)-1]>>4]
		}
	}
}

// DecodeLowNibbles is DecodeNibbles for whole blocks that have the earlier of two codes in a byte's low nibble.
func (l Level) DecodeLowNibbles(
	dst []float32, codes []byte, codebook *[16]float32, scales []float32, size int, rounding Rounding,
) {
	dst, codes = dst[:len(scales)*size], codes[:len(scales)*size/2]
	done := size * l.decodeLowNibbles(dst, codes, codebook, scales, size, int(rounding))
	if done == len(dst) {
		return
	}
	l.DecodeNibbles(dst[done:], codes[done/2:], codebook, scales[done/size:], size, rounding)
	for i := done; i < len(dst); i += 2 {
		dst[i], dst[i+1] = dst[i+1], dst[i]
	}
}

// NibbleBlock is the length of the blocks that EncodeNibbles takes.
const NibbleBlock = 64

// EncodeNibbles writes the code of value * (1/max(peak, floor)) for one whole block of values to each peak.
func (l Level) EncodeNibbles(codes []byte, values, peaks []float32, floor float32, search *Search) {
	codes, values = codes[:len(peaks)*NibbleBlock/2], values[:len(peaks)*NibbleBlock]
	for block := l.encodeNibbles(codes, values, peaks, floor, &search.tree); block < len(peaks); block++ {
		reciprocal := 1 / max(peaks[block], floor)
		pairs := (*[NibbleBlock / 2]byte)(codes[block*NibbleBlock/2:])
		source := (*[NibbleBlock]float32)(values[block*NibbleBlock:])
		for i := range pairs {
			pairs[i] = search.Code(source[2*i]*reciprocal)<<4 | search.Code(source[2*i+1]*reciprocal)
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
