package safetensors

import (
	"context"
	"encoding/binary"
	"errors"
	"io"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/paging"
)

// File is an open safetensors file. It is safe for concurrent readers. The byte slices that it hands out
// are read-only, and valid until Close.
type File struct {
	path     string
	content  *paging.File
	header   []byte
	tensors  []*Tensor
	byName   map[string]*Tensor
	metadata map[string]string
	records  records
	// closers hold what strided tensors are read through.
	closers []io.Closer
}

// Open checks the header of a file or URL. It maps a local file read-only, keeping no
// descriptor open, and fetches a remote one's tensors as they are needed.
func Open(path string) (*File, error) { return OpenIn(context.Background(), storage.Any{}, path) }

// OpenIn is Open through a store. Cancelling ctx ends every read of a remote file, including later ones.
func OpenIn(ctx context.Context, store storage.Reader, path string) (*File, error) {
	content, err := paging.Open(ctx, store, path)
	if err != nil {
		return nil, err
	}
	file := &File{path: path, content: content}
	head, err := readHead(content)
	if err != nil {
		content.Close()
		return nil, err
	}
	if err := file.parse(head); err != nil {
		content.Close()
		return nil, job.Refuse("%s: %w", path, err)
	}
	paging.Evict(content.Bytes[:prefixBytes+len(file.header)])
	return file, nil
}

// readHead returns the start of a file, at least as far as the end of its header.
func readHead(content *paging.File) ([]byte, error) {
	const usualHead = 128 << 10
	if content.Fetcher == nil {
		return content.Bytes, nil
	}
	head := make([]byte, min(usualHead, len(content.Bytes)))
	if _, err := content.Fetcher.ReadAt(head, 0); err != nil || len(head) < usualHead {
		return head, err
	}
	length := binary.LittleEndian.Uint64(head)
	if length <= usualHead-prefixBytes || length > maxHeaderBytes || len(content.Bytes) == usualHead {
		return head, nil
	}
	rest := make([]byte, min(prefixBytes+int(length), len(content.Bytes))-usualHead)
	_, err := content.Fetcher.ReadAt(rest, usualHead)
	return append(head, rest...), err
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

// Bytes returns the whole file, to be read between paging.Prefetch and paging.Release.
func (f *File) Bytes() []byte { return f.content.Bytes }

// Path returns the path that the file was opened by.
func (f *File) Path() string { return f.path }

// Stamp identifies the version of the file that was opened.
func (f *File) Stamp() string { return f.content.Stamp }

// Close unmaps the file. Closing twice is harmless.
func (f *File) Close() error {
	err := f.content.Close()
	for _, closer := range f.closers {
		err = errors.Join(err, closer.Close())
	}
	f.header, f.closers = nil, nil
	return err
}
