package validate

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/quant"
)

// The limits on a calibrated weight. Errors are norms of differences, as shares of the expected norm. An honest
// 4-bit weight is near 0.1, and one with swapped nibbles or transposed is 1 or more.
const (
	maxUnfoldedDenseError = 0.1
	maxFP8Error           = 0.15
	maxRowError           = 0.6
	maxGroupError         = 0.85
	// maxGainDrift bounds how much larger or smaller a whole weight is than it should be.
	maxGainDrift = 0.15
	// A column may be clipped by half, so its gain is allowed more.
	leastColumnGain, mostColumnGain = 0.35, 1.65
	// sureShift is the number of standard errors at which a group's mean error is no accident.
	sureShift = 8
	// negligible is the share of a weight's mean square below which an error is ignored.
	negligible = 1e-4
)

// fit measures a candidate's matrix against the source's with its folded scales applied.
type fit struct {
	Pair
	// factors multiply the source's columns. They are nil if none was rescaled, and NaN where unknown.
	factors []float64
	// rowGains are estimated only for a producer, whose readers must then agree with them.
	rowGains  gains
	groupSize int

	total   quant.Error
	columns []moments
	// worst is the suspect row or group with the largest mean square error.
	worst struct {
		meanSquare float64
		fault      string
	}
}

// moments are the sums that give the least-squares gain from expected to decoded values.
type moments struct{ product, square float64 }

func fitMatrix(ctx context.Context, pair Pair, factors []float64, isProducer bool) (*fit, error) {
	source, err := pair.Source.Decoder()
	if err != nil {
		return nil, err
	}
	candidate, err := pair.Candidate.Decoder()
	if err != nil {
		return nil, err
	}
	width := pair.Source.Shape[len(pair.Source.Shape)-1]
	rows, batch := pair.Source.Elements()/width, max(1, stream.ChunkSize/width)
	size, _ := pair.Candidate.Int4Groups()
	f := &fit{Pair: pair, factors: factors, groupSize: cmp.Or(size, quant.NF4BlockSize), columns: make([]moments, width)}
	if isProducer {
		f.rowGains = make(gains, rows)
	}
	expected, decoded := make([]float32, width), make([]float32, width)
	for from := 0; from < rows && ctx.Err() == nil; from += batch {
		to := min(from+batch, rows)
		reading(from*width, (to-from)*width, func() {
			for row := from; row < to; row++ {
				source.Decode(quant.Fast, expected, row*width)
				candidate.Decode(quant.Fast, decoded, row*width)
				f.addRow(row, expected, decoded)
			}
		}, pair.Source, pair.Candidate)
	}
	return f, ctx.Err()
}

func (f *fit) addRow(row int, expected, decoded []float32) {
	for column, factor := range f.factors {
		if expected[column] *= float32(factor); math.IsNaN(factor) {
			expected[column], decoded[column] = 0, 0*decoded[column] // a NaN stays one
		}
	}
	if f.rowGains != nil {
		f.rowGains[row] = matchGain(expected, decoded)
	}
	whole := quant.Fast.Compare(expected, decoded)
	f.total.Add(whole)
	width := float64(len(expected))
	if whole.Relative() > maxRowError {
		f.suspect(whole.SumSquares/width, "row %d of %s differs from the source's by %.0f%% of its norm", row, f.Source.Name, 100*whole.Relative())
		if f.rowGains != nil {
			f.rowGains[row] = math.NaN()
		}
	}
	for from := 0; from < len(expected); from += f.groupSize {
		to := min(from+f.groupSize, len(expected))
		f.addGroup(row, from, expected[from:to], decoded[from:to], whole.SourceSumSquares/width)
	}
}

// matchGain multiplies expected by the gain that brings it nearest to decoded, if that is positive.
func matchGain(expected, decoded []float32) float64 {
	var sums moments
	for i, value := range expected {
		sums.product += float64(value) * float64(decoded[i])
		sums.square += float64(value) * float64(value)
	}
	gain := sums.product / sums.square
	if !(gain > 0) {
		return math.NaN()
	}
	for i := range expected {
		expected[i] *= float32(gain)
	}
	return gain
}

// addGroup looks for the marks of a wrong scale or wrong codes, which leave little of the group, and of
// a wrong zero point, which shifts all of it by whole steps where rounding errors would cancel.
func (f *fit) addGroup(row, from int, expected, decoded []float32, rowMeanSquare float64) {
	var shift, errors, energy float64
	columns, low, high := f.columns[from:][:len(expected)], decoded[0], decoded[0]
	for i, value := range decoded[:len(expected)] {
		want, got := float64(expected[i]), float64(value)
		shift, errors, energy = shift+got-want, errors+(got-want)*(got-want), energy+want*want
		columns[i].product += want * got
		columns[i].square += want * want
		if value < low {
			low = value
		}
		if value > high {
			high = value
		}
	}
	count := float64(len(expected))
	shift, errors, energy = shift/count, errors/count, energy/count
	halfStep := float64(high-low) / 30
	switch {
	case errors > maxGroupError*maxGroupError*max(energy, rowMeanSquare/2):
		f.suspect(errors, "the %.0f elements of %s from %v on bear no likeness to the source's", count, f.Source.Name, []int{row, from})
	case math.Abs(shift) > max(halfStep, 0.1*math.Sqrt(rowMeanSquare)) && shift*shift*count > sureShift*sureShift*(errors-shift*shift):
		f.suspect(errors, "the %.0f elements of %s from %v on are all off by about %.3g, as from a wrong zero point", count, f.Source.Name, []int{row, from}, shift)
	}
}

func (f *fit) suspect(meanSquare float64, format string, args ...any) {
	if meanSquare > f.worst.meanSquare {
		f.worst.meanSquare, f.worst.fault = meanSquare, fmt.Sprintf(format, args...)
	}
}

func (f *fit) verdict() verdict {
	limit := maxUnfoldedDenseError
	if f.Candidate.IsPacked() {
		limit = maxFP8Error
		if f.Candidate.CodeBits() < 8 {
			limit = maxRelativeError
		}
	}
	result := f.within(f.total, limit)
	result.isUnfolded = true
	if f.worst.meanSquare > negligible*f.total.SourceSumSquares/float64(f.Source.Elements()) {
		result.fault = cmp.Or(result.fault, f.worst.fault)
	}
	result.fault = cmp.Or(result.fault, f.gainFault())
	return result
}

// gainFault looks for scales that were folded into one side of an input only.
func (f *fit) gainFault() string {
	// Rounding hides the gain of a column that is smaller than a step, and error feedback zeroes one that no input reaches.
	const leastRows = 32
	visible := 16 * f.total.SumSquares / float64(len(f.columns))
	var all moments
	for column, sums := range f.columns {
		all.product, all.square = all.product+sums.product, all.square+sums.square
		gain := sums.product / sums.square
		if f.Source.Elements() >= leastRows*len(f.columns) && max(1, gain*gain)*sums.square > visible && gain != 0 && (gain < leastColumnGain || gain > mostColumnGain) {
			return fmt.Sprintf("column %d of %s is %.3g times what the source's and the scale of its input make it", column, f.Source.Name, gain)
		}
	}
	if gain := all.product / all.square; math.Abs(gain-1) > maxGainDrift {
		return fmt.Sprintf("%s is %.3g times what the source's and the scales of its input make it", f.Source.Name, gain)
	}
	return ""
}
