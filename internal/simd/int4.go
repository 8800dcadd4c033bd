package simd

import (
	"encoding/binary"
	"math"
)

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
			done := l.decodeInt4(dst[from:], codes[from/2:], scales[group:group+1], zeros[group:], whole, int(rounding))
			from += whole * done
		}
		for i := from; i < to; i++ {
			dst[i] = float32(int(codes[i/2]>>(i%2*4)&15)-int(zeros[group]&15)) * scales[group]
		}
		Portable.RoundValues(dst[from:to], rounding)
	}
}

// ScaleByGroups sets values[i] to (values[i] - zeros[groups[i]]) * scales[groups[i]]. A zero point is a byte's low
// nibble.
func (l Level) ScaleByGroups(values []float32, groups []int32, scales []float32, zeros []byte) {
	groups, zeros = groups[:len(values)], zeros[:len(scales)]
	// One look-up finds both: a scale that was stored in 16 bits leaves room for the zero point in its lowest four.
	const mostForAVX2, mostForAVX512, widestPart = 128, 512, 32
	done := 0
	if len(scales) <= mostForAVX2 || len(scales) <= mostForAVX512 && l >= AVX512 {
		var table [mostForAVX512]uint32
		var usedBits uint32
		for group, scale := range scales {
			bits := math.Float32bits(scale)
			table[group], usedBits = bits|uint32(zeros[group]&15), usedBits|bits
		}
		if usedBits&15 == 0 {
			done = l.scaleByGroups(values, groups, table[:widestPart*blockCount(len(scales), widestPart)])
		}
	}
	for i, group := range groups[done:] {
		values[done+i] = (values[done+i] - float32(zeros[group]&15)) * scales[group]
	}
}

// CopyLines copies count lines of a width. The strides are the bytes from one line to the next.
func (l Level) CopyLines(dst, src []byte, dstStride, srcStride, count, width int) {
	const cacheLine = 64
	if count == 0 {
		return
	}
	_, _ = dst[(count-1)*dstStride+width-1], src[(count-1)*srcStride+width-1]
	done := 0
	if width == cacheLine {
		done = l.copyLines(dst, src, dstStride, srcStride, count)
	}
	for line := done; line < count; line++ {
		copy(dst[line*dstStride:][:width], src[line*srcStride:])
	}
}

// TransposeWords transposes a matrix of 32-bit words, rows by columns. The strides are the bytes from one row to the
// next.
func (l Level) TransposeWords(dst, src []byte, dstStride, srcStride, rows, columns int) {
	const square = 8
	if rows == 0 || columns == 0 {
		return
	}
	_, _ = dst[(columns-1)*dstStride+4*rows-1], src[(rows-1)*srcStride+4*columns-1]
	for from := 0; from < columns; from += square {
		done := 0
		if from+square <= columns {
			done = l.transposeWords(dst[from*dstStride:], src[4*from:], dstStride, srcStride, rows)
		}
		for column := from; done < rows && column < min(from+square, columns); column++ {
			for row := done; row < rows; row++ {
				*(*[4]byte)(dst[column*dstStride+4*row:]) = [4]byte(src[row*srcStride+4*column:])
			}
		}
	}
}

// TransposeNibbles exchanges nibble m of line n with nibble n of line m, within each column of 32-bit words.
func (l Level) TransposeNibbles(lines *[8][64]byte) {
	masks := [...]uint64{4: 0x0000FFFF0000FFFF, 2: 0x00FF00FF00FF00FF, 1: 0x0F0F0F0F0F0F0F0F}
	for at := l.transposeNibbles(lines); at < len(lines[0]); at += 8 {
		var v [8]uint64
		for n := range v {
			v[n] = binary.LittleEndian.Uint64(lines[n][at:])
		}
		// Swapping the off-diagonal quarters of ever smaller squares transposes the whole.
		for apart := 4; apart > 0; apart /= 2 {
			for n := 0; n < len(v); n = (n + apart + 1) &^ apart {
				differing := (v[n]>>(4*apart) ^ v[n+apart]) & masks[apart]
				v[n], v[n+apart] = v[n]^differing<<(4*apart), v[n+apart]^differing
			}
		}
		for n := range v {
			binary.LittleEndian.PutUint64(lines[n][at:], v[n])
		}
	}
}
