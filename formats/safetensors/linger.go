package safetensors

import (
	"slices"
	"sync"
)

const (
	// smallRange is what one page fault maps at the least. A range below it shares its pages with
	// the next ones, which would fault them in again if each were dropped in its turn.
	smallRange = 64 << 10
	// lingeringRegions is how many regions wait to be dropped, over all files.
	lingeringRegions = 8
)

// region is the part of a mapping that one page table covers.
type region struct {
	mapping  *mapping
	from, to int
}

// lingering holds the regions in which small ranges were released, the oldest first. Its lock
// is held while one is dropped, since after a close the addresses may be another's.
var lingering struct {
	sync.Mutex
	regions []region
}

// linger puts off dropping a region until readers have gone on to others.
func (r region) linger() {
	lingering.Lock()
	defer lingering.Unlock()
	if slices.Contains(lingering.regions, r) {
		return
	}
	if lingering.regions = append(lingering.regions, r); len(lingering.regions) > lingeringRegions {
		lingering.regions[0].drop()
		lingering.regions = slices.Delete(lingering.regions, 0, 1)
	}
}

func (r region) drop() { dropPages(r.mapping.pages(r.from, r.to-r.from)) }

func (m *mapping) forgetLingering() {
	lingering.Lock()
	defer lingering.Unlock()
	lingering.regions = slices.DeleteFunc(lingering.regions, func(r region) bool { return r.mapping == m })
}
