package safetensors

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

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
	// closers hold what strided tensors are read through.
	closers []io.Closer
}

// Open checks the header of a file or URL. It maps a local file read-only, keeping no
// descriptor open, and fetches a remote one's tensors as they are needed.
func Open(path string) (*File, error) { return OpenContext(context.Background(), path) }

// OpenContext is Open with a context. Cancelling it ends every read of a remote file, including later ones.
func OpenContext(ctx context.Context, path string) (*File, error) {
	file, head, err := locate(ctx, path)
	if err != nil {
		return nil, err
	}
	if err := file.parse(head); err != nil {
		_ = file.memory.close() // the refusal matters more
		return nil, job.Refuse("%s: %w", path, err)
	}
	register(file)
	if local, isLocal := file.memory.(*mapping); isLocal {
		local.release(0, prefixBytes+len(file.header))
	}
	return file, nil
}

func locate(ctx context.Context, path string) (file *File, head []byte, err error) {
	if storage.IsURL(path) {
		return locateRemote(ctx, path)
	}
	return locateLocal(path)
}

func locateLocal(path string) (file *File, head []byte, err error) {
	handle, info, err := inputfile.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer handle.Close()
	mapped, err := mapFile(handle, info.Size())
	if err != nil {
		return nil, nil, fmt.Errorf("%s: mapping into memory: %w", path, err)
	}
	return &File{path: path, stamp: storage.Stamp(info), content: mapped.content, memory: mapped}, mapped.content, nil
}

// locateRemote fetches the start of a file, as far as the end of its header.
func locateRemote(ctx context.Context, url string) (file *File, head []byte, err error) {
	const usualHead = 128 << 10
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		if err != nil {
			cancel()
		}
	}()
	remote, err := storage.OpenRemote(ctx, url)
	if err != nil {
		return nil, nil, inputfile.Classify(url, err)
	}
	head = make([]byte, min(usualHead, remote.Size))
	if _, err = remote.ReadAt(head, 0); err == nil && len(head) == usualHead {
		if length := binary.LittleEndian.Uint64(head); length > usualHead-prefixBytes && length <= maxHeaderBytes {
			head = append(head, make([]byte, min(prefixBytes+int64(length), remote.Size)-usualHead)...)
			_, err = remote.ReadAt(head[usualHead:], usualHead)
		}
	}
	if err != nil {
		return nil, nil, err
	}
	window, err := newWindow(remote, remote.Size, cancel)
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

// Header returns the header's JSON as stored, without the length before it. After OpenViews it lists the views.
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
	err := f.memory.close()
	for _, closer := range f.closers {
		err = errors.Join(err, closer.Close())
	}
	return err
}
