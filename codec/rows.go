package codec

import "github.com/requant-project/requant/formats/safetensors"

// These are the lazy views of one weight, from which package view builds views of a model. None reads any data.

// RowSplitter is a Storage that can be cut between rows.
type RowSplitter interface {
	// SplitRows returns a function that gives the Storage of so many rows of whole, from a first row on.
	SplitRows(whole *Weight, rows int) func(first int) Storage
}

// RowReorderer is a Storage that may keep its rows apart, and then reads its tables through InRowOrder.
type RowReorderer interface {
	CanReorderRows() bool
}

// Renamed returns the weight under another name.
func (w *Weight) Renamed(name string) *Weight {
	view := *w
	view.Name = name
	return &view
}

// SplitRows cuts a stack of matrices into matrices of so many rows. It reports false if the format cannot be cut.
func (w *Weight) SplitRows(rows int) ([]*Weight, bool) {
	if stack, isJoined := w.Storage.(joined); isJoined && len(w.Shape) == 3 {
		return stack.unstack(rows)
	}
	splitter, canSplit := w.Storage.(RowSplitter)
	if !canSplit || len(w.Shape) != 3 || w.Elements() == 0 || w.Shape[1]%rows != 0 {
		return nil, false
	}
	storageFrom := splitter.SplitRows(w, rows)
	var matrices []*Weight
	for first := 0; first < w.Shape[0]*w.Shape[1]; first += rows {
		matrix := *w
		matrix.Shape = []int{rows, w.Shape[2]}
		matrix.Storage = storageFrom(first)
		matrix.Parts = []*safetensors.Tensor{w.Parts[0].Rows(first, rows)}
		if first == 0 { // the scales count toward the model's size only once
			matrix.Parts = append(matrix.Parts, w.Parts[1:]...)
		}
		matrices = append(matrices, &matrix)
	}
	return matrices, true
}

// SplitVectors cuts the rows of a dense matrix into vectors of a length. It reports false for any other weight.
func (w *Weight) SplitVectors(length int) ([]*Weight, bool) {
	if stack, isJoined := w.Storage.(joined); isJoined && len(w.Shape) == 2 {
		return stack.unstack(length)
	}
	if _, isDense := w.Storage.(Dense); !isDense || len(w.Shape) != 2 || w.Elements() == 0 || w.Shape[1]%length != 0 {
		return nil, false
	}
	stored := w.Parts[0].Rows(0, w.Shape[0])
	stored.Shape = []int{w.Elements() / length, length}
	vectors := make([]*Weight, stored.Shape[0])
	for i := range vectors {
		vector := *w
		vector.Shape, vector.Parts = []int{length}, []*safetensors.Tensor{stored.Rows(i, 1)}
		vectors[i] = &vector
	}
	return vectors, true
}

// ReorderRows returns a matrix whose row i is the stored row storedRow(i), or false if the format cannot do that.
func (w *Weight) ReorderRows(storedRow func(row int) int) (*Weight, bool) {
	reorderer, isReorderer := w.Storage.(RowReorderer)
	if !isReorderer || !reorderer.CanReorderRows() || len(w.Shape) != 2 || w.storedRow != nil || w.firstColumn != nil {
		return nil, false
	}
	view := *w
	view.storedRow = storedRow
	return &view, true
}

// InRowOrder puts a table that has some values for each stored row into the order of a weight's rows.
func InRowOrder[T any](w *Weight, stored []T) []T {
	if w.storedRow == nil {
		return stored
	}
	ordered := make([]T, 0, len(stored))
	width := len(stored) / max(w.Shape[0], 1)
	for row := range w.Shape[0] {
		ordered = append(ordered, stored[w.storedRow(row)*width:][:width]...)
	}
	return ordered
}
