package quant

import "math"

// Error measures how far values lie from their source. A NaN or an infinity
// on either side makes SumSquares and Max non-finite.
type Error struct {
	SumSquares       float64 // of the differences
	SourceSumSquares float64
	Max              float64 // the largest difference, in magnitude
}

// Compare measures got against source, which has the same length.
func (k Kernels) Compare(source, got []float32) Error {
	if len(source) != len(got) {
		panic("quant: compared runs differ in length")
	}
	var e Error
	e.SumSquares, e.SourceSumSquares, e.Max = k.level.Distance(source, got)
	return e
}

// Add extends e with the error of another run.
func (e *Error) Add(other Error) {
	e.SumSquares += other.SumSquares
	e.SourceSumSquares += other.SourceSumSquares
	e.Max = max(e.Max, other.Max)
}

// Relative is the norm of the differences over that of the source, and 0 if nothing differs.
func (e Error) Relative() float64 {
	if e.SumSquares == 0 {
		return 0
	}
	return math.Sqrt(e.SumSquares / e.SourceSumSquares)
}
