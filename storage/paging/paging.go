// Package paging shows a local or remote file as one read-only slice of bytes, of which only the parts in use are
// in memory. A reader calls Prefetch on a part before it reads it, and Release afterwards.
package paging

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"unsafe"

	"github.com/edsrzf/mmap-go"

	"github.com/requant-project/requant/storage"
)

// File is an open file. It is safe for concurrent readers.
type File struct {
	// Bytes is the whole file, and is nil after Close.
	Bytes []byte
	// Stamp identifies the version of the file that was opened.
	Stamp string
	// Fetcher reads the bytes without paging them in. It is nil for a mapped file, where nothing has to be fetched.
	Fetcher io.ReaderAt

	memory interface {
		hold(start, length int)
		release(start, length int)
		close() error
	}
}

// Open maps a local file, and keeps no descriptor open. Of a remote file it fetches the parts that are asked for,
// until ctx is cancelled.
func Open(ctx context.Context, store storage.Reader, path string) (file *File, err error) {
	ctx, cancel := context.WithCancel(ctx)
	input, err := storage.OpenInput(ctx, store, path)
	if err != nil {
		cancel()
		return nil, err
	}
	defer input.Close()
	if input.Local == nil {
		file, err = Fetched(input, input.Size(), cancel)
	} else {
		cancel()
		file, err = mapFile(input)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: mapping into memory: %w", path, err)
	}
	file.Stamp = input.Stamp
	return file, nil
}

func mapFile(input *storage.Input) (*File, error) {
	if input.Size() == 0 {
		return &File{}, nil
	}
	content, err := mmap.Map(input.Local, mmap.RDONLY, 0)
	if err != nil {
		return nil, err
	}
	return register(&File{Bytes: content, memory: &mapping{content: content}}), nil
}

// Close unmaps the file. Closing twice is harmless.
func (f *File) Close() error {
	if f.Bytes == nil {
		return nil
	}
	open.Lock()
	open.files = slices.DeleteFunc(open.files, func(other *File) bool { return other == f })
	open.Unlock()
	f.Bytes = nil
	return f.memory.close()
}

// Prefetch makes part of an open file ready to read, by fetching it if the file is remote.
// Each call is paired with one of Release. It ignores memory that belongs to no open file.
func Prefetch(data []byte) {
	if file, start := owner(data); file != nil {
		file.memory.hold(start, len(data))
	}
}

// Release ends a Prefetch, and takes the bytes out of resident memory unless others need them.
func Release(data []byte) {
	if file, start := owner(data); file != nil {
		file.memory.release(start, len(data))
	}
}

// Equal compares two slices, either of which may be part of an open file.
func Equal(a, b []byte) bool {
	for _, side := range [][]byte{a, b} {
		Prefetch(side)
		defer Release(side)
	}
	return bytes.Equal(a, b)
}

// Warm reads part of a mapped file into memory ahead of its use. It needs no Release, and fetches nothing remote.
func Warm(data []byte) {
	if file, start := owner(data); file != nil && file.Fetcher == nil {
		file.memory.hold(start, len(data))
		populatePages(file.memory.(*mapping).pages(start, len(data)))
	}
}

// Evict drops part of a mapped file from resident memory, with the neighbouring pages that reading it brought in.
func Evict(data []byte) {
	if file, start := owner(data); file != nil && file.Fetcher == nil {
		file.memory.(*mapping).releaseAround(start, len(data))
	}
}

// open lists the open files by address. Releasing any other memory would zero it, so each slice is looked up here.
var open struct {
	sync.RWMutex
	files []*File
}

func owner(data []byte) (file *File, start int) {
	open.RLock()
	defer open.RUnlock()
	i, found := slices.BinarySearchFunc(open.files, address(data), byAddress)
	if !found {
		i--
	}
	if i < 0 || len(data) == 0 || address(data)-address(open.files[i].Bytes) >= uintptr(len(open.files[i].Bytes)) {
		return nil, 0
	}
	return open.files[i], int(address(data) - address(open.files[i].Bytes))
}

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

func byAddress(file *File, target uintptr) int { return cmp.Compare(address(file.Bytes), target) }

func register(file *File) *File {
	open.Lock()
	defer open.Unlock()
	i, _ := slices.BinarySearchFunc(open.files, address(file.Bytes), byAddress)
	open.files = slices.Insert(open.files, i, file)
	return file
}
