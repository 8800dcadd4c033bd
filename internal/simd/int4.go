package simd

// DecodeInt4 sets dst[i] to (code - zeros[i/size]) * scales[i/size], and rounds it. The earlier of two codes
// is in a byte's low nibble, as is a zero point. The last group may be short; size is even unless there is no other.
func (l Level) DecodeInt4(dst []float32, codes []byte, scales []float32, zeros []byte, size int, rounding Rounding) {
	const step = 32
	groups := blockCount(len(dst), size)
	codes, scales, zeros = codes[:(len(dst)+1)/2], scales[:groups], zeros[:groups]
	group := 0
	if size%step == 0 {
		group = l.decodeInt4(dst, codes, scales[:len(dst)/size], zeros, size, int(rounding))
	}
	for ; group < groups; group++ {
		from, to := group*size, min((group+1)*size, len(dst))
		if whole := (to - from) &^ (step - 1); whole > 0 {
			from += whole * l.decodeInt4(dst[from:], codes[from/2:], scales[group:group+1], zeros[group:], whole, int(rounding))
		}
		for i := from; i < to; i++ {
			dst[i] = float32(int(codes[i/2]>>(i%2*4)&15)-int(zeros[group]&15)) * scales[group]
		}
		Portable.RoundValues(dst[from:to], rounding)
	}
}
