package quant

import (
	"math"

	"github.com/requant-project/requant/internal/simd"
)

const (
	// nf4HalfGap is half the widest gap in the codebook, from -1 to -0.696, rounded up.
	nf4HalfGap = 0.15191
	// nestedHalfGap is the same for the nested codebook. It is 0.0070 in ours, and 0.0105 where an
	// older bitsandbytes has set the first entry to -1. The rest is for the table through which
	// bitsandbytes finds an almost nearest code.
	nestedHalfGap = 0.0107
	// arithmeticSlack covers the roundings of F32 arithmetic, as a share of the absmax.
	arithmeticSlack = 0x1p-20
)

// Check holds a run of decoded values against the source that w was quantized from. The run
// starts on a block, and ends on one or at the weight's end. Check returns the run's
// error and the index in the run of the first element outside the format's bound, or -1.
//
// The bound follows the source block's largest magnitude a. Let d be what double quantization
// and Rounding can add. Every element must lie within 0.152a + d of its source. The largest
// one is coded exactly, so it must lie within d, which is to say that the stored absmax must.
// NaN and infinity are always outside.
func (w *NF4) Check(k Kernels, source, decoded []float32, first int) (Error, int) {
	mustHoldRun(w.elements(), first, len(source))
	if end := first + len(source); first%w.BlockSize != 0 || end%w.BlockSize != 0 && end != w.elements() {
		panic("quant: a checked run must hold whole blocks")
	}
	measured := k.Compare(source, decoded)
	var buffer, peaks, errors [batchBlocks]float32
	for from := 0; from < len(source); {
		block := (first + from) / w.BlockSize
		absmax := w.absmaxBatch(k, &buffer, block, ceilDiv(len(source)-from, w.BlockSize))
		to := min(from+len(absmax)*w.BlockSize, len(source))
		k.level.BlockPeaks(peaks[:], source[from:to], w.BlockSize)
		k.level.BlockErrors(errors[:], source[from:to], decoded[from:to], w.BlockSize)
		bound := w.bound(block)
		if bad := k.level.FirstBlockOutside(peaks[:len(absmax)], absmax, errors[:], bound); bad >= 0 {
			from += bad * w.BlockSize
			to = min(from+w.BlockSize, to)
			return measured, from + elementToBlame(source[from:to], decoded[from:to], peaks[bad], bound)
		}
		from = to
	}
	return measured, -1
}

// bound returns the limits of a block, which hold for its whole nested block. Rounding counts three
// times: a tool may cast the source to it before quantizing, which moves both an element and the
// absmax, and decoding rounds again. Blocks below absmaxFloor are not scaled to the codebook's range at all.
func (w *NF4) bound(block int) simd.BlockBound {
	rounding := precisions[w.Rounding]
	bound := simd.BlockBound{
		Step:     nf4HalfGap,
		Relative: 3*rounding.relative + arithmeticSlack,
		Absolute: 3*rounding.underflow + 4*absmaxFloor,
	}
	if w.Nested != nil {
		bound.Absolute += nestedHalfGap * w.Nested.Absmax[block/w.Nested.BlockSize]
	}
	return bound
}

// elementToBlame returns the first element of a failed block that is too far from its source.
// If none is, the absmax was wrong, and that shows most in the largest element.
func elementToBlame(source, decoded []float32, peak float32, bound simd.BlockBound) int {
	_, limit := bound.Limits(peak)
	largest := 0
	for i, value := range source {
		difference := math.Abs(float64(value - decoded[i]))
		if math.IsNaN(difference) || difference >= float64(limit) {
			return i
		}
		if math.Abs(float64(value)) > math.Abs(float64(source[largest])) {
			largest = i
		}
	}
	return largest
}
