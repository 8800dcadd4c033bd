package worker

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/requant-project/requant/internal/memory"
)

// memoryPerSlot covers a streaming activity, and its share of the one that runs a model.
const memoryPerSlot = 1 << 30

// defaultSlots is small because each activity spreads over all cores. A second one
// computes while the first waits for the disk; more help where one file limits writing.
func defaultSlots(cores int, bytes int64) int {
	return max(1, min(max(2, cores/4), int(bytes/memoryPerSlot)))
}

// memoryLimit is the machine's memory, or the process's share of it.
func memoryLimit() int64 {
	limit := uint64(math.MaxInt64)
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) == nil {
		limit = machine.Totalram * uint64(machine.Unit)
	}
	return min(int64(limit), memory.ProcessLimit().Bytes)
}
