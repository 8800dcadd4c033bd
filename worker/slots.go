package worker

import (
	"math"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sys/unix"
)

// memoryPerSlot covers a streaming activity, and its share of the one that runs a model.
const memoryPerSlot = 1 << 30

// defaultSlots is small because each activity spreads over all cores. A second one
// computes while the first waits for the disk; more help where one file limits writing.
func defaultSlots(cores int, memory int64) int {
	return max(1, min(max(2, cores/4), int(memory/memoryPerSlot)))
}

// memoryLimit is the machine's memory, or a container's share of it.
func memoryLimit() int64 {
	limit := uint64(math.MaxInt64)
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) == nil {
		limit = machine.Totalram * uint64(machine.Unit)
	}
	if share, err := memlimit.FromCgroup(); err == nil {
		limit = min(limit, share)
	}
	return int64(limit)
}
