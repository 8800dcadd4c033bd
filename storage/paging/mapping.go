package paging

import (
	"os"
	"slices"
	"sync"

	"github.com/edsrzf/mmap-go"
)

const (
	// smallRange is the least that one page fault maps. A smaller range shares its pages with
	// the next ones, which would fault them in again if each were dropped at once.
	smallRange = 64 << 10
	// deferredRegions is how many regions wait to be dropped, over all files.
	deferredRegions = 8
)

// mapping is a local file in memory.
type mapping struct {
	content mmap.MMap
	// Large reads are asked for only once weights are wanted, so that headers alone stay cheap on a cold disk.
	largeReads sync.Once
}

func (m *mapping) pages(start, length int) []byte {
	return m.content[start-start%os.Getpagesize() : start+length]
}

// hold leaves the reading to page faults, which map many pages each and are cheaper than populating the range.
func (m *mapping) hold(_, _ int) { m.largeReads.Do(func() { readInLargeSteps(m.content) }) }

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
	const entryBytes = 8
	reach := os.Getpagesize() / entryBytes * os.Getpagesize()
	into := func(offset int) int { return int((address(m.content) + uintptr(offset)) % uintptr(reach)) }
	last := start + length - 1
	around := region{m, max(start-into(start), 0), min(last-into(last)+reach, len(m.content))}
	if length < smallRange {
		around.dropLater()
	} else {
		around.drop()
	}
}

func (m *mapping) close() error {
	deferred.Lock()
	deferred.regions = slices.DeleteFunc(deferred.regions, func(r region) bool { return r.mapping == m })
	deferred.Unlock()
	return m.content.Unmap()
}

// region is the part of a mapping that one page table covers.
type region struct {
	mapping  *mapping
	from, to int
}

// deferred holds the regions in which small ranges were released, the oldest first. Its lock
// is held while one is dropped, since after a close the addresses may belong to another file.
var deferred struct {
	sync.Mutex
	regions []region
}

// dropLater puts off dropping a region until readers have gone on to others.
func (r region) dropLater() {
	deferred.Lock()
	defer deferred.Unlock()
	if slices.Contains(deferred.regions, r) {
		return
	}
	deferred.regions = append(deferred.regions, r)
	if len(deferred.regions) > deferredRegions {
		deferred.regions[0].drop()
		deferred.regions = slices.Delete(deferred.regions, 0, 1)
	}
}

func (r region) drop() { dropPages(r.mapping.pages(r.from, r.to-r.from)) }
