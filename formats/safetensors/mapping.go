package safetensors

import (
	"cmp"
	"os"
	"slices"
	"sync"
	"unsafe"

	"github.com/edsrzf/mmap-go"
)

// memory is where a file's bytes are: a mapping of a local file, or a window on a remote one.
type memory interface {
	hold(start, length int)
	release(start, length int)
	close() error
}

type mapping mmap.MMap

func (m mapping) pages(start, length int) []byte {
	return m[start-start%os.Getpagesize() : start+length]
}

// hold leaves the pages to their faults: each maps many, and populating would also visit every one.
func (mapping) hold(_, _ int) {}

func (m mapping) release(start, length int) { dropPages(m.pages(start, length)) }

func (m mapping) close() error {
	if len(m) == 0 {
		return nil
	}
	return (*mmap.MMap)(&m).Unmap()
}

func mapFile(file *os.File, size int64) (mapping, error) {
	if size == 0 {
		return nil, nil
	}
	mapped, err := mmap.Map(file, mmap.RDONLY, 0)
	return mapping(mapped), err
}

// open lists the open files by address. Releasing any other memory would zero it, so
// Prefetch and Release look their argument up here.
var open struct {
	sync.RWMutex
	files []*File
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

func owner(data []byte) (file *File, start int) {
	open.RLock()
	defer open.RUnlock()
	i, found := slices.BinarySearchFunc(open.files, address(data), byAddress)
	if !found {
		i--
	}
	if i < 0 || len(data) == 0 || address(data)-address(open.files[i].content) >= uintptr(len(open.files[i].content)) {
		return nil, 0
	}
	return open.files[i], int(address(data) - address(open.files[i].content))
}

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

func byAddress(file *File, target uintptr) int { return cmp.Compare(address(file.content), target) }

func register(file *File) {
	open.Lock()
	defer open.Unlock()
	i, _ := slices.BinarySearchFunc(open.files, address(file.content), byAddress)
	open.files = slices.Insert(open.files, i, file)
}

func unregister(file *File) {
	open.Lock()
	defer open.Unlock()
	open.files = slices.DeleteFunc(open.files, func(other *File) bool { return other == file })
}
