package round

import "github.com/requant-project/requant/tensor"

// rowLog collects rows on their device, since reading each batch's would make the host wait for a GPU.
type rowLog struct {
	parts []*tensor.Tensor
	// count is how many rows were ever added.
	count int
}

// add makes some rows live as long as owner does. They should not be a view of something larger.
func (l *rowLog) add(rows, owner *tensor.Tensor) {
	l.parts = append(l.parts, rows.KeepWith(owner))
	l.count += rows.Dim(0)
}

// take empties the log, and returns its rows. They are nil if there were none.
func (l *rowLog) take() *tensor.Tensor {
	if l.parts == nil {
		return nil
	}
	defer l.free()
	return tensor.Cat(0, l.parts...)
}

// read is take to the host.
func (l *rowLog) read() []float32 {
	rows := l.take()
	if rows == nil {
		return nil
	}
	defer rows.Free()
	return rows.Float32s()
}

func (l *rowLog) free() {
	for _, part := range l.parts {
		part.Free()
	}
	l.parts = nil
}
