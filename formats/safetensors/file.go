package safetensors

import (
	"fmt"
	"slices"
	"time"

	"github.com/requant-project/requant/formats/internal/inputfile"
	"github.com/requant-project/requant/job"
)

// File is an open safetensors file. It is safe for concurrent readers. The byte slices that it hands out
// are read-only, and valid until Close.
type File struct {
	path     string
	modified time.Time
	content  []byte
	header   []byte
	tensors  []*Tensor
	byName   map[string]*Tensor
	metadata map[string]string
}

// Tensor is one tensor of a File.
type Tensor struct {
	Info
	Offset int64 // from the start of the file
	file   *File
}

// Open checks a file's header and maps the file read-only. It keeps no descriptor open.
func Open(path string) (*File, error) {
	handle, info, err := inputfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	content, err := mapFile(handle, info.Size())
	if err != nil {
		return nil, fmt.Errorf("%s: mapping into memory: %w", path, err)
	}
	file, err := parse(content)
	if err != nil {
		_ = unmap(content) // the refusal matters more
		return nil, job.Refuse("%s: %w", path, err)
	}
	file.path, file.modified = path, info.ModTime()
	Release(file.header)
	return file, nil
}

// Tensors returns the tensors in data order. The caller must not change the slice.
func (f *File) Tensors() []*Tensor { return f.tensors }

// Tensor finds a tensor by name.
func (f *File) Tensor(name string) (*Tensor, bool) {
	tensor, found := f.byName[name]
	return tensor, found
}

// Metadata returns the header's free-form strings.
func (f *File) Metadata() map[string]string { return f.metadata }

// Header returns the header's JSON as stored, without the length before it.
func (f *File) Header() []byte { return f.header }

// Bytes returns the whole file.
func (f *File) Bytes() []byte { return f.content }

// Path returns the path that the file was opened by.
func (f *File) Path() string { return f.path }

// Modified returns the file's modification time when it was opened.
func (f *File) Modified() time.Time { return f.modified }

// Close unmaps the file. Closing twice is harmless.
func (f *File) Close() error {
	content := f.content
	f.content, f.header = nil, nil
	return unmap(content)
}

// File returns the file that holds the tensor.
func (t *Tensor) File() *File { return t.file }

// Data returns the tensor's bytes without copying. The format does not promise that they are aligned.
func (t *Tensor) Data() []byte {
	end := t.Offset + t.Bytes()
	return t.file.content[t.Offset:end:end]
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
