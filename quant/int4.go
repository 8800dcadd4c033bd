package quant

import (
	"fmt"
	"slices"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// Int4 is a matrix of 4-bit integers, in groups along each row. An element is (code - zero point) * scale
// in F32, rounded once to Rounding. AWQ, GPTQ and compressed-tensors all store this, in orders of their own.
type Int4 struct {
	Dims     []int
	Rounding tensor.DType
	// Codes are in the order ByRows, and may alias a mapped file.
	Codes []byte
	// GroupSize is even, or the whole row. A row's last group may be short.
	GroupSize int
	// Scales and Zeros, 0 to 15, hold a value for each group of each row.
	Scales []float32
	Zeros  []byte
	// Groups, unless nil, gives each column's group, as GPTQ's g_idx does under act-order.
	Groups []int32
}

var _ tensor.Packed = (*Int4)(nil)

// Shape returns Dims.
func (w *Int4) Shape() []int { return w.Dims }

// DType returns Rounding.
func (w *Int4) DType() tensor.DType { return w.Rounding }

// GroupsPerRow is the number of scales in a row.
func (w *Int4) GroupsPerRow() int { return ceilDiv(w.Dims[1], w.GroupSize) }

// Validate reports whether the fields agree with each other, as the other methods assume. It does not read Codes.
func (w *Int4) Validate() error {
	if count, ok := elementCount(w.Dims); !ok || count == 0 || len(w.Dims) != 2 {
		return fmt.Errorf("shape %v is not that of a matrix", w.Dims)
	}
	rows, columns := w.Dims[0], w.Dims[1]
	if w.GroupSize < 1 || w.GroupSize%2 == 1 && w.GroupSize < columns {
		return fmt.Errorf("group size %d is not a positive even number", w.GroupSize)
	}
	groups := w.GroupsPerRow()
	isNoGroup := func(group int32) bool { return group < 0 || int(group) >= groups }
	switch {
	case len(w.Codes) != rows*Int4RowBytes(columns):
		return fmt.Errorf("shape %v needs %d bytes of codes, not %d", w.Dims, rows*Int4RowBytes(columns), len(w.Codes))
	case len(w.Zeros) != rows*groups:
		return fmt.Errorf("shape %v needs %d zero points, not %d", w.Dims, rows*groups, len(w.Zeros))
	case w.Groups != nil && (len(w.Groups) != columns || slices.ContainsFunc(w.Groups, isNoGroup)):
		return fmt.Errorf("the group index does not put each of %d columns in one of %d groups", columns, groups)
	}
	return checkTable("the scale", w.Scales, rows*groups)
}

// Decode fills dst with the row-major elements from first on.
func (w *Int4) Decode(dst []float32, first int) { w.DecodeWith(Fast, dst, first) }

// DecodeWith is Decode on the given kernels.
func (w *Int4) DecodeWith(k Kernels, dst []float32, first int) {
	columns, groups, rounding := w.Dims[1], w.GroupsPerRow(), precisions[w.Rounding].rounding
	mustHoldRun(w.Dims[0]*columns, first, len(dst))
	for row, column := first/columns, first%columns; len(dst) > 0; row, column = row+1, 0 {
		part := dst[:min(len(dst), columns-column)]
		codes := w.Codes[row*Int4RowBytes(columns):]
		scales, zeros := w.Scales[row*groups:][:groups], w.Zeros[row*groups:][:groups]
		if w.Groups == nil {
			k.decodeGroups(part, column, codes, scales, zeros, w.GroupSize, rounding)
		} else {
			k.decodeGroups(part, column, codes, []float32{1}, []byte{0}, columns, simd.ToF32)
			k.level.ScaleByGroups(part, w.Groups[column:], scales, zeros)
			k.level.RoundValues(part, rounding)
		}
		dst = dst[len(part):]
	}
}

// decodeGroups fills dst with part of a row, from any column on.
func (k Kernels) decodeGroups(
	dst []float32, column int, codes []byte, scales []float32, zeros []byte, size int, rounding simd.Rounding,
) {
	for len(dst) > 0 {
		group, into, count := column/size, column%size, len(dst)
		if into > 0 {
			count = min(count, size-into)
		}
		if column%2 == 0 {
			k.level.DecodeInt4(dst[:count], codes[column/2:], scales[group:], zeros[group:], size, rounding)
		} else {
			var pair [2]float32
			k.level.DecodeInt4(pair[:], codes[column/2:], scales[group:], zeros[group:], len(pair), rounding)
			dst[0], count = pair[1], 1
		}
		dst, column = dst[count:], column+count
	}
}
