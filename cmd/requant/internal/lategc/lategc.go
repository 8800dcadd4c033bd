// Package lategc delays a program's first garbage collections. Package initializers and the
// embedded server's start leave little garbage, and yet trigger a collection at each doubling
// of the heap, which is much of what a short command costs. Import it for its effect.
package lategc

import (
	"os"
	"runtime"
	"runtime/debug"
)

// firstCollection is about the memory that a small job reaches anyway, so its peak stays the same.
const firstCollection = 90 << 20

// heapGrowth replaces Go's default of 100 percent. Most of the live heap is the server's fixed
// tables, and leaving room to double those would raise every job's peak for nothing.
const heapGrowth = 75

func init() {
	percent, limit := debug.SetGCPercent(-1), debug.SetMemoryLimit(-1)
	if os.Getenv("GOGC") == "" {
		percent = heapGrowth
	}
	debug.SetMemoryLimit(min(firstCollection, limit))
	restore := func(struct{}) {
		debug.SetGCPercent(percent)
		debug.SetMemoryLimit(limit)
	}
	// The next collection frees this object. As a pointer, it shares no block with other small ones.
	runtime.AddCleanup(new(*byte), restore, struct{}{})
}
