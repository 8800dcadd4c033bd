package quant

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

const (
	e4m3Largest = 448
	// peakFloor keeps a tiny block's scale and its reciprocal normal numbers.
	peakFloor = 0x1p-100
	// peakStep divides the size of any block whose peak the kernels find.
	peakStep = 32
)

// RaisePeaks raises each of the grid's values to the largest magnitude that it covers in a run of a weight.
// Runs that share a value must not be given at once.
func (k Kernels) RaisePeaks(grid *ScaleGrid, values []float32, first int) {
	grid.eachSpan(first, len(values), func(from, to int, peaks []float32, run int) {
		var found [32]float32
		for from < to {
			end, blocks := min(from+run, to), 1
			if run%peakStep == 0 {
				end = min(from+run*len(found), to)
				blocks = ceilDiv(end-from, run)
			}
			if blocks == 1 {
				found[0] = k.Peak(values[from:end])
			} else {
				k.level.BlockPeaks(found[:], values[from:end], run)
			}
			for i, peak := range found[:blocks] {
				peaks[i] = max(peaks[i], peak)
			}
			from, peaks = end, peaks[blocks:]
		}
	})
}

// Peak returns the largest magnitude among the values, or NaN if one is.
func (k Kernels) Peak(values []float32) float32 {
	// One block of whole vectors, and perhaps a short one.
	var peaks [2]float32
	k.level.BlockPeaks(peaks[:], values, max(len(values)/peakStep, 1)*peakStep)
	return max(peaks[0], peaks[1])
}

// E4M3Scale returns the scale to store, as a dtype, for values of a largest magnitude, and what to multiply
// them by before they are encoded. In F32 both equal those of transformers' own FP8 quantizer.
func E4M3Scale(peak float32, dtype tensor.DType) (scale, multiplier float32) {
	if peak == 0 {
		return 1, 1
	}
	peak = max(peak, peakFloor)
	if dtype == tensor.F32 {
		multiplier = float32(1/peak) * e4m3Largest
		return 1 / multiplier, multiplier
	}
	scale = roundScale(peak/e4m3Largest, dtype)
	return scale, 1 / scale
}

// roundScale returns a scale as a dtype stores it.
func roundScale(scale float32, dtype tensor.DType) float32 {
	rounded := [1]float32{scale}
	if dtype == tensor.F16 && rounded[0] < 0x1p-14 {
		// A subnormal has few bits, and rounding it down would cut off the largest values.
		rounded[0] = float32(math.Ceil(float64(rounded[0])*0x1p24) * 0x1p-24)
	}
	Portable.Round(rounded[:], dtype)
	return rounded[0]
}

// EncodeE4M3 writes the codes nearest to a run of a weight times its multipliers. It saturates at ±448.
func (k Kernels) EncodeE4M3(codes []byte, values []float32, first int, multipliers *ScaleGrid) {
	multipliers.eachSpan(first, len(values), func(from, to int, scales []float32, run int) {
		k.level.EncodeE4M3(codes[from:to], values[from:to], scales, run)
	})
}

// halfSteps holds each format's largest relative rounding error, and its largest absolute one near zero.
var halfSteps = [...]struct{ relative, subnormal float32 }{
	E4M3: {0x1p-4, 0x1p-10}, E5M2: {0x1p-3, 0x1p-17}, E4M3FNUZ: {0x1p-4, 0x1p-11}, E5M2FNUZ: {0x1p-3, 0x1p-18},
}

// Check holds a run of decoded values against the source that w was quantized from. It returns the run's error
// and the index of the first element that is more than half a step off, or -1. Producers that divide in BF16
// round the quotient once before they encode it, and may round the scale down, hence some slack.
func (w *FP8) Check(k Kernels, source, decoded []float32, first int) (Error, int) {
	const slack = 0x1p-7
	half := halfSteps[w.Format]
	bad := k.firstNotNear(w.Grid, source, decoded, first, half.relative+slack, half.subnormal*(1+16*slack))
	return k.Compare(source, decoded), bad
}
