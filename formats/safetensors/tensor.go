package safetensors

import (
	"fmt"
	"slices"
	"sync"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage/paging"
)

// Tensor is one tensor of a File.
type Tensor struct {
	Info
	Offset int64 // from the start of the file
	file   *File
	// pinned is set while Data keeps a remote tensor in memory.
	pinned  bool
	pinning sync.Mutex
}

// File returns the file that holds the tensor.
func (t *Tensor) File() *File { return t.file }

// Data returns the tensor's bytes without copying. The format does not promise that they are aligned.
// A remote tensor is fetched whole, and stays in memory until Release.
func (t *Tensor) Data() []byte {
	if t.file.content.Fetcher != nil {
		t.pinning.Lock()
		defer t.pinning.Unlock()
		if !t.pinned {
			paging.Prefetch(t.View())
			t.pinned = true
		}
	}
	return t.View()
}

// Copy returns a small tensor's bytes in memory of their own, which leaves nothing of a remote file held.
func (t *Tensor) Copy() []byte {
	if t.file.content.Fetcher != nil {
		if record := t.file.record(t); record != nil {
			return slices.Clone(record)
		}
		paging.Prefetch(t.View())
		defer paging.Release(t.View())
	}
	return slices.Clone(t.View())
}

// View is Data for streaming: any part of it is read between paging.Prefetch and paging.Release.
func (t *Tensor) View() []byte { return t.file.Bytes()[t.Offset:t.end():t.end()] }

// SharesBytes reports whether two tensors are one under two names, which only OpenViews allows.
func (t *Tensor) SharesBytes(other *Tensor) bool {
	return t.file == other.file && t.Offset == other.Offset && t.DType == other.DType && slices.Equal(t.Shape, other.Shape)
}

func (t *Tensor) end() int64 { return t.Offset + t.Bytes() }

// Release takes the tensor out of resident memory. Call Data again before reading it again.
func (t *Tensor) Release() {
	t.pinning.Lock()
	defer t.pinning.Unlock()
	if t.pinned {
		paging.Release(t.View())
	}
	paging.Evict(t.View())
	t.pinned = false
}

// Shard returns the part of the tensor that one of several tensor-parallel ranks holds. Along axis 0 the
// bytes are a view of the mapping; along axis 1 they are gathered into a new slice.
func (t *Tensor) Shard(axis, rank, ranks int) (Info, []byte, error) {
	refuse := func(format string, args ...any) (Info, []byte, error) {
		return Info{}, nil, job.Refuse("%s: tensor %q: %s", t.file.path, t.Name, fmt.Sprintf(format, args...))
	}
	switch {
	case axis < 0 || axis > 1 || axis >= len(t.Shape):
		return refuse("shape %v cannot be split along axis %d", t.Shape, axis)
	case rank < 0 || rank >= ranks:
		return refuse("there is no rank %d among %d", rank, ranks)
	case t.Shape[axis]%ranks != 0:
		return refuse("axis %d of shape %v does not divide among %d ranks", axis, t.Shape, ranks)
	}
	part := Info{Name: t.Name, DType: t.DType, Shape: slices.Clone(t.Shape)}
	part.Shape[axis] /= ranks
	run := Info{DType: t.DType, Shape: part.Shape[axis:]}
	if err := run.check(); err != nil {
		return refuse("a rank's part: %v", err)
	}
	data, runBytes := t.Data(), int(run.Bytes())
	if axis == 0 {
		return part, slices.Clip(data[rank*runBytes:][:runBytes]), nil
	}
	gathered := make([]byte, 0, part.Bytes())
	for start := rank * runBytes; start < len(data); start += ranks * runBytes {
		gathered = append(gathered, data[start:][:runBytes]...)
	}
	return part, gathered, nil
}

// Rows returns count runs of the last axis, from run first on, as a matrix of its own that keeps
// the tensor's name. The runs must exist, and the dtype must fill whole bytes.
func (t *Tensor) Rows(first, count int) *Tensor {
	width := t.Shape[len(t.Shape)-1]
	before := Info{DType: t.DType, Shape: []int{first, width}}
	rows := Info{Name: t.Name, DType: t.DType, Shape: []int{count, width}}
	return &Tensor{Info: rows, Offset: t.Offset + before.Bytes(), file: t.file}
}
