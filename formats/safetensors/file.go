package safetensors

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"

	"github.com/requant-project/requant/formats/internal/inputfile"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// File is an open safetensors file. It is safe for concurrent readers. The byte slices that it hands out
// are read-only, and valid until Close.
type File struct {
	path     string
	stamp    string
	memory   memory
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
	// pinned is set while Data keeps a remote tensor in memory.
	pinned  bool
	pinning sync.Mutex
}

// Open checks the header of a file or URL. It maps a local file read-only, keeping no
// descriptor open, and fetches a remote one's tensors as they are needed.
func Open(path string) (*File, error) {
	locate := locateLocal
	if storage.IsURL(path) {
		locate = locateRemote
	}
	file, head, err := locate(path)
	if err != nil {
		return nil, err
	}
	if err := file.parse(head); err != nil {
		_ = file.memory.close() // the refusal matters more
		return nil, job.Refuse("%s: %w", path, err)
	}
	register(file)
	if local, isLocal := file.memory.(mapping); isLocal {
		local.release(0, prefixBytes+len(file.header))
	}
	return file, nil
}

func locateLocal(path string) (file *File, head []byte, err error) {
	handle, info, err := inputfile.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer handle.Close()
	content, err := mapFile(handle, info.Size())
	if err != nil {
		return nil, nil, fmt.Errorf("%s: mapping into memory: %w", path, err)
	}
	return &File{path: path, stamp: storage.Stamp(info), content: content, memory: content}, content, nil
}

// locateRemote fetches the start of a file, as far as the end of its header.
func locateRemote(url string) (file *File, head []byte, err error) {
	const usualHead = 128 << 10
	remote, err := storage.OpenRemote(context.Background(), url)
	if err != nil {
		return nil, nil, inputfile.Classify(url, err)
	}
	head = make([]byte, min(usualHead, remote.Size))
	if _, err = remote.ReadAt(head, 0); err == nil && len(head) == usualHead {
		if length := binary.LittleEndian.Uint64(head); length > usualHead-prefixBytes && length <= maxHeaderBytes {
			head = make([]byte, min(prefixBytes+int64(length), remote.Size))
			_, err = remote.ReadAt(head, 0)
		}
	}
	if err != nil {
		return nil, nil, err
	}
	window, err := newWindow(remote, remote.Size)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: reserving memory: %w", url, err)
	}
	return &File{path: url, stamp: remote.Stamp, content: window.content, memory: window}, head, nil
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

// Bytes returns the whole file, to be read between Prefetch and Release.
func (f *File) Bytes() []byte { return f.content }

// Path returns the path that the file was opened by.
func (f *File) Path() string { return f.path }

// Stamp identifies the version of the file that was opened.
func (f *File) Stamp() string { return f.stamp }

// Close unmaps the file. Closing twice is harmless.
func (f *File) Close() error {
	if f.content == nil {
		return nil
	}
	unregister(f)
	f.content, f.header = nil, nil
	return f.memory.close()
}

// File returns the file that holds the tensor.
func (t *Tensor) File() *File { return t.file }

// Data returns the tensor's bytes without copying. The format does not promise that they are aligned.
// A remote tensor is fetched whole, and stays in memory until Release.
func (t *Tensor) Data() []byte {
	if _, isRemote := t.file.memory.(*window); isRemote {
		t.pinning.Lock()
		defer t.pinning.Unlock()
		if !t.pinned {
			Prefetch(t.View())
			t.pinned = true
		}
	}
	return t.View()
}

// Copy returns a small tensor's bytes in memory of their own, which leaves nothing of a remote file held.
func (t *Tensor) Copy() []byte {
	if _, isRemote := t.file.memory.(*window); isRemote {
		Prefetch(t.View())
		defer Release(t.View())
	}
	return slices.Clone(t.View())
}

// Warm starts a local tensor's pages on their way into memory. It needs no Release of its own, and never fails.
func (t *Tensor) Warm() {
	if local, isLocal := t.file.memory.(mapping); isLocal && t.Bytes() > 0 {
		populatePages(local.pages(int(t.Offset), int(t.Bytes())))
	}
}

// View is Data for streaming: any part of it is read between Prefetch and Release of that part.
func (t *Tensor) View() []byte {
	end := t.Offset + t.Bytes()
	return t.file.content[t.Offset:end:end]
}

// Release takes the tensor out of resident memory. Call Data again before reading it again.
func (t *Tensor) Release() {
	t.pinning.Lock()
	defer t.pinning.Unlock()
	if local, isLocal := t.file.memory.(mapping); isLocal {
		local.releaseAround(int(t.Offset), int(t.Bytes()))
	} else if t.pinned {
		Release(t.View())
	}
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
