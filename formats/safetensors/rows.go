package safetensors

// Rows returns count runs of the last axis, from run first on, as a matrix of its own that keeps
// the tensor's name. The runs must exist, and the dtype must fill whole bytes.
func (t *Tensor) Rows(first, count int) *Tensor {
	width := t.Shape[len(t.Shape)-1]
	before := Info{DType: t.DType, Shape: []int{first, width}}
	return &Tensor{Info: Info{Name: t.Name, DType: t.DType, Shape: []int{count, width}}, Offset: t.Offset + before.Bytes(), file: t.file}
}
