package safetensors

import (
	"os"
	"slices"
	"sync"
	"unsafe"

	"github.com/edsrzf/mmap-go"
)

// live lists the open mappings. Releasing any other memory would zero it, so advice is checked against the list.
var live struct {
	sync.RWMutex
	mappings [][]byte
}

// Prefetch faults in part of an open file with one call instead of one fault per page. It is best effort,
// and ignores memory that belongs to no open file.
func Prefetch(data []byte) { advise(data, populatePages) }

// Release takes part of an open file out of the process's resident memory. The bytes stay readable, also
// for concurrent readers. It is best effort, and ignores memory that belongs to no open file.
func Release(data []byte) { advise(data, dropPages) }

// advise applies action to the pages that data touches.
func advise(data []byte, action func(pages []byte)) {
	if len(data) == 0 {
		return
	}
	if pages := mappedPages(data); pages != nil {
		action(pages)
	}
}

func mappedPages(data []byte) []byte {
	live.RLock()
	defer live.RUnlock()
	for _, mapping := range live.mappings {
		if offset := address(data) - address(mapping); offset < uintptr(len(mapping)) {
			start := int(offset)
			return mapping[start-start%os.Getpagesize() : start+len(data)]
		}
	}
	return nil
}

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

func mapFile(file *os.File, size int64) ([]byte, error) {
	if size == 0 {
		return nil, nil
	}
	mapping, err := mmap.Map(file, mmap.RDONLY, 0)
	if err != nil {
		return nil, err
	}
	live.Lock()
	defer live.Unlock()
	live.mappings = append(live.mappings, mapping)
	return mapping, nil
}

func unmap(mapping mmap.MMap) error {
	if mapping == nil {
		return nil
	}
	live.Lock()
	live.mappings = slices.DeleteFunc(live.mappings, func(other []byte) bool { return address(other) == address(mapping) })
	live.Unlock()
	return mapping.Unmap()
}
