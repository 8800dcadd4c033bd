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

type mapping struct {
	content mmap.MMap
	// Large reads are asked for only once weights are wanted, so that headers alone stay cheap on a cold disk.
	largeReads sync.Once
}

func (m *mapping) pages(start, length int) []byte {
	return m.content[start-start%os.Getpagesize() : start+length]
}

// hold leaves the pages to their faults: each maps many, and populating would also visit every one.
func (m *mapping) hold(_, _ int) { m.largeReads.Do(func() { readInLargeSteps(m.content) }) }

func (m *mapping) populate(start, length int) {
	m.hold(start, length)
	populatePages(m.pages(start, length))
}

func (m *mapping) release(start, length int) {
	if length < smallRange {
		m.releaseAround(start, length)
		return
	}
	dropPages(m.pages(start, length))
}

// releaseAround drops a range with the neighbours that reading it may have mapped: a fault maps any cached
// pages nearby that share its page table. Left alone, those add up with the number of tensors.
func (m *mapping) releaseAround(start, length int) {
	if length == 0 {
		return
	}
	const entryBytes = 8
	reach := os.Getpagesize() / entryBytes * os.Getpagesize()
	into := func(offset int) int { return int((address(m.content) + uintptr(offset)) % uintptr(reach)) }
	last := start + length - 1
	around := region{m, max(start-into(start), 0), min(last-into(last)+reach, len(m.content))}
	if length < smallRange {
		around.linger()
	} else {
		around.drop()
	}
}

func (m *mapping) close() error {
	if len(m.content) == 0 {
		return nil
	}
	m.forgetLingering()
	return m.content.Unmap()
}

func mapFile(file *os.File, size int64) (*mapping, error) {
	if size == 0 {
		return &mapping{}, nil
	}
	content, err := mmap.Map(file, mmap.RDONLY, 0)
	return &mapping{content: content}, err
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
