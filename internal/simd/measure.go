package simd

import "math"

// magnitudeBits orders floats by magnitude, with NaN above all.
func magnitudeBits(value float32) uint32 { return math.Float32bits(value) &^ (1 << 31) }

func magnitude(value float32) float32 { return math.Float32frombits(magnitudeBits(value)) }

// FirstNotBelow returns the index of the first value that is NaN or whose magnitude reaches limit, or -1.
func (l Level) FirstNotBelow(values []float32, limit float32) int {
	for i := l.skipBelow(values, limit); i < len(values); i++ {
		if !(magnitude(values[i]) < limit) {
			return i
		}
	}
	return -1
}

// Distance returns the sum of (a-b)², the sum of a² and the largest |a-b|, each right to five digits or more.
// No square overflows or vanishes.
func (l Level) Distance(a, b []float32) (differenceSquares, squares, largest float64) {
	// Vectors add up in F32, so they take a short run at a time. F64 takes over where F32 lacks the range.
	const run, leastSquares, leastDifference = 4096, 0x1p-80, 0x1p-40
	for b = b[:len(a)]; len(a) > 0; {
		var totals [3]float32
		count := min(len(a), run)
		done := l.distance(&totals, a[:count], b)
		inRange := totals[0]+totals[1] <= math.MaxFloat32 && totals[1] >= leastSquares
		if inRange && (totals[2] >= leastDifference || totals[2] == 0) {
			differenceSquares += float64(totals[0])
			squares += float64(totals[1])
			largest = max(largest, float64(totals[2]))
		} else {
			done = 0
		}
		for i := done; i < count; i++ {
			value := float64(a[i])
			difference := math.Abs(value - float64(b[i]))
			differenceSquares += difference * difference
			squares += value * value
			if difference > largest {
				largest = difference
			}
		}
		a, b = a[count:], b[count:]
	}
	if math.IsNaN(differenceSquares) {
		largest = math.NaN()
	}
	return differenceSquares, squares, largest
}

// BlockPeaks writes the largest magnitude in each block of values, or NaN if it holds one.
// size is a positive multiple of 32, and the last block may be short.
func (l Level) BlockPeaks(peaks, values []float32, size int) {
	peaks = peaks[:blockCount(len(values), size)]
	for block := l.blockPeaks(peaks[:len(values)/size], values, size); block < len(peaks); block++ {
		var peak uint32
		for _, value := range values[block*size : min((block+1)*size, len(values))] {
			peak = max(peak, magnitudeBits(value))
		}
		peaks[block] = math.Float32frombits(peak)
	}
}

// BlockErrors is BlockPeaks of a-b.
func (l Level) BlockErrors(peaks, a, b []float32, size int) {
	peaks, b = peaks[:blockCount(len(a), size)], b[:len(a)]
	for block := l.blockErrors(peaks[:len(a)/size], a, b, size); block < len(peaks); block++ {
		var peak uint32
		for i := block * size; i < min((block+1)*size, len(a)); i++ {
			peak = max(peak, magnitudeBits(a[i]-b[i]))
		}
		peaks[block] = math.Float32frombits(peak)
	}
}

func blockCount(elements, size int) int { return (elements + size - 1) / size }

// BlockBound limits the errors of a quantized block whose source has a given largest magnitude.
type BlockBound struct {
	// Relative and Absolute say how far the block's scale may be from that magnitude.
	Relative, Absolute float32
	// Step is the share of that magnitude which the choice of a code adds to an element's error.
	Step float32
}

// Limits returns what the error of the scale, and that of any element, must stay below.
func (b BlockBound) Limits(peak float32) (scale, element float32) {
	scale = float32(peak*b.Relative) + b.Absolute // the conversions forbid a fused multiply-add
	return scale, float32(peak*b.Step) + scale
}

// FirstBlockOutside returns the first block whose scale or largest error breaks the bound, or -1. NaN breaks it.
func (l Level) FirstBlockOutside(peaks, scales, errors []float32, bound BlockBound) int {
	scales, errors = scales[:len(peaks)], errors[:len(peaks)]
	for i := l.skipBounded(peaks, scales, errors, bound.Relative, bound.Absolute, bound.Step); i < len(peaks); i++ {
		scaleLimit, elementLimit := bound.Limits(peaks[i])
		if !(magnitude(scales[i]-peaks[i]) < scaleLimit && errors[i] < elementLimit) {
			return i
		}
	}
	return -1
}
