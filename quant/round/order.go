package round

import (
	"cmp"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// permutation is an order of channels, from the last to be rounded to the first.
type permutation struct {
	// channels lists the channel at each position. forward is that on the device, and inverse undoes it.
	channels         []int32
	forward, inverse *tensor.Tensor
}

func newPermutation(dev *tensor.Device, order []int32) permutation {
	inverse := make([]int32, len(order))
	for position, channel := range order {
		inverse[channel] = int32(position)
	}
	return permutation{order, tensor.FromSlice(dev, order), tensor.FromSlice(dev, inverse)}
}

// ascending returns the indices that sort some values.
func ascending(values []float32) []int32 {
	order := make([]int32, len(values))
	for i := range order {
		order[i] = int32(i)
	}
	slices.SortStableFunc(order, func(a, b int32) int { return cmp.Compare(values[a], values[b]) })
	return order
}

// reorder permutes both axes of a symmetric matrix, which it frees. It moves whole rows,
// and never holds more than two copies.
func reorder(symmetric, order *tensor.Tensor) *tensor.Tensor {
	rows := symmetric.IndexSelect(0, order)
	symmetric.Free()
	turned := rows.Transpose(0, 1)
	columns := turned.Copy()
	turned.Free()
	rows.Free()
	defer columns.Free()
	return columns.IndexSelect(0, order)
}

// dampedFactor returns the Cholesky factor of a symmetric matrix, which it frees, with energy × damping + floor added
// to its diagonal. A matrix that floating-point errors have left indefinite gets more damping. If that fails too,
// the result is nil.
func dampedFactor(symmetric, energy *tensor.Tensor, damping, floor float32) (factor *tensor.Tensor, diagonal []float32) {
	defer symmetric.Free()
	for _, multiple := range []float32{1, 30, 1000} {
		factor = symmetric.Cholesky(energy.Affine(float64(multiple*damping), float64(floor)))
		if diagonal = diagonalOf(factor); !slices.ContainsFunc(diagonal, isTooLarge) {
			return factor, diagonal
		}
		factor.Free()
	}
	return nil, nil
}

// invertUpper returns the inverse of a small upper triangular matrix.
func invertUpper(upper *tensor.Tensor) *tensor.Tensor {
	size, values := upper.Dim(0), upper.Float32s()
	inverse := make([]float32, size*size)
	for j := size - 1; j >= 0; j-- {
		row, diagonal := inverse[j*size:][:size], values[j*size+j]
		row[j] = 1 / diagonal
		for i := j + 1; i < size; i++ {
			coefficient := values[j*size+i] / diagonal
			for k := i; k < size; k++ {
				row[k] -= float32(coefficient * inverse[i*size+k])
			}
		}
	}
	return tensor.FromSlice(upper.Device(), inverse, size, size)
}
