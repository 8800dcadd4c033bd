//go:build cuda

package cublas

import (
	"encoding/binary"
	"slices"

	"gorgonia.org/cu"
)

// Addresses lists the matrices of some products that differ in nothing else.
type Addresses struct{ result, left, right []cu.DevicePtr }

// CanMerge reports whether MultiplyEach may take a product. cuBLAS cannot see the addresses in a table, and
// assumes that they are aligned.
func (p Product) CanMerge() bool {
	const alignment = 16
	return !slices.ContainsFunc([]Matrix{p.Result, p.Left, p.Right}, func(m Matrix) bool {
		return m.Address%alignment != 0 || p.Batch > 1 && m.Stride*m.DType.Size()%alignment != 0
	})
}

// Add lists each matrix of a product's batch.
func (a *Addresses) Add(p Product) {
	for i := range p.Batch {
		at := func(m Matrix) cu.DevicePtr { return m.Address + cu.DevicePtr(i*m.Stride*m.DType.Size()) }
		a.result, a.left, a.right = append(a.result, at(p.Result)), append(a.left, at(p.Left)), append(a.right, at(p.Right))
	}
}

// First returns a product with the addresses that were added first.
func (a *Addresses) First(p Product) Product {
	p.Result.Address, p.Left.Address, p.Right.Address = a.result[0], a.left[0], a.right[0]
	return p
}

// Table returns the bytes that MultiplyEach needs on the GPU.
func (a *Addresses) Table() (table []byte) {
	for _, address := range slices.Concat(a.result, a.left, a.right) {
		table = binary.NativeEndian.AppendUint64(table, uint64(address))
	}
	return table
}

// MultiplyEach queues count products like p as one. table is where their Addresses.Table lies on the GPU.
func (h *Handle) MultiplyEach(p Product, count int, table cu.DevicePtr) error {
	p.Batch *= count
	column := cu.DevicePtr(8 * p.Batch)
	p.Result.Address, p.Left.Address, p.Right.Address = table, table+column, table+2*column
	return h.multiply(p, true)
}
