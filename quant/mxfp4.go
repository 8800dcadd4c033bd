package quant

import (
	"encoding/binary"
	"math"

	"github.com/requant-project/requant/tensor"
)

const (
	// MXFP4BlockSize is how many consecutive elements share an exponent.
	MXFP4BlockSize = 32
	// E8M0NaN is the one byte that is no exponent.
	E8M0NaN = 0xFF
)

// e2m1Values holds the value of each 4-bit float. The top bit is the sign, so code 8 is negative zero.
var e2m1Values = [16]float32{
	0, 0.5, 1, 1.5, 2, 3, 4, 6,
	float32(math.Copysign(0, -1)), -0.5, -1, -1.5, -2, -3, -4, -6,
}

// E8M0 returns 2^(exponent - 127). The exponent is not E8M0NaN.
func E8M0(exponent byte) float32 {
	if exponent == 0 {
		return 0x1p-127
	}
	return math.Float32frombits(uint32(exponent) << 23)
}

// MXFP4 is a weight of 4-bit floats (E2M1) whose rows are whole blocks. An element is its code's value times
// its block's power of two, rounded to Rounding. The slices may alias mapped files.
type MXFP4 struct {
	Dims      []int
	Rounding  tensor.DType
	Codes     []byte // two to a byte, the earlier in the low nibble
	Exponents []byte // an E8M0 for each block
}

var _ tensor.Packed = (*MXFP4)(nil)

// Shape returns Dims.
func (w *MXFP4) Shape() []int { return w.Dims }

// DType returns Rounding.
func (w *MXFP4) DType() tensor.DType { return w.Rounding }

// Decode fills dst with the row-major elements from first on.
func (w *MXFP4) Decode(dst []float32, first int) { w.DecodeWith(Fast, dst, first) }

// DecodeWith is Decode on the given kernels.
func (w *MXFP4) DecodeWith(k Kernels, dst []float32, first int) {
	var buffer [mxfp4Batch]float32
	for len(dst) > 0 {
		block, into := first/MXFP4BlockSize, first%MXFP4BlockSize
		var count int
		if into == 0 && len(dst) >= MXFP4BlockSize {
			scales := w.scales(buffer[:min(len(buffer), len(dst)/MXFP4BlockSize)], block)
			count = len(scales) * MXFP4BlockSize
			w.decodeBlocks(k, dst[:count], block, scales)
		} else {
			var whole [MXFP4BlockSize]float32
			w.decodeBlocks(k, whole[:], block, w.scales(buffer[:1], block))
			count = copy(dst, whole[into:])
		}
		dst, first = dst[count:], first+count
	}
}

// mxfp4Batch is how many blocks a kernel is given at once, so that their scales fit on the stack.
const mxfp4Batch = 32

func (w *MXFP4) decodeBlocks(k Kernels, dst []float32, first int, scales []float32) {
	codes := w.Codes[first*MXFP4BlockSize/2:]
	k.level.DecodeLowNibbles(dst, codes, &e2m1Values, scales, MXFP4BlockSize, precisions[w.Rounding].rounding)
}

// scales fills dst with the scales of the blocks from first on.
func (w *MXFP4) scales(dst []float32, first int) []float32 {
	for i, exponent := range w.Exponents[first:][:len(dst)] {
		dst[i] = E8M0(exponent)
	}
	return dst
}

// InNF4Layout returns a copy of the weight in bitsandbytes' layout, with its own codebook, for kernels that read that.
func (w *MXFP4) InNF4Layout() *NF4 {
	const lowNibbles = 0x0F0F0F0F0F0F0F0F
	codes := make([]byte, len(w.Codes))
	for at := 0; at < len(codes); at += 8 {
		word := binary.LittleEndian.Uint64(w.Codes[at:])
		binary.LittleEndian.PutUint64(codes[at:], word&lowNibbles<<4|word>>4&lowNibbles)
	}
	return &NF4{
		Dims: w.Dims, Rounding: w.Rounding, BlockSize: MXFP4BlockSize, Codes: codes, Codebook: e2m1Values[:],
		Absmax: bytesOf(w.scales(make([]float32, len(w.Exponents)), 0)),
	}
}

// Check holds a run of decoded values, which starts a block, against the source that w was quantized from.
// It returns the run's error and the index of the first element that rounding does not explain, or -1.
func (w *MXFP4) Check(k Kernels, source, decoded []float32, first int) (Error, int) {
	// The codes below 2 are half a scale apart. Above that, rounding moves a value by at most a fifth,
	// and an exponent that was rounded down clips one of nearly 8 to 6.
	const steps, relative = 0.26, 0.26
	scales := w.scales(make([]float32, ceilDiv(len(source), MXFP4BlockSize)), first/MXFP4BlockSize)
	return k.Compare(source, decoded), k.level.FirstNotNear(source, decoded, scales, MXFP4BlockSize, relative, steps)
}
