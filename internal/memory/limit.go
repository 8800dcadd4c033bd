// Package memory finds the limits on this process's memory.
package memory

import (
	"bytes"
	"fmt"
	"math"
	"os"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sys/unix"
)

// Unlimited is the Bytes of a process that has no limit.
const Unlimited = math.MaxInt64

// Limit is how much memory the process may allocate.
type Limit struct {
	Bytes int64
	// Source names what sets the limit, as in "ulimit -d".
	Source string
}

// ProcessLimit returns the tightest of the cgroup's limit, ulimit -d and ulimit -v.
func ProcessLimit() Limit {
	tightest := Limit{Bytes: Unlimited}
	consider := func(size int64, source string) {
		if size < tightest.Bytes {
			tightest = Limit{max(size, 0), source}
		}
	}
	if share, err := memlimit.FromCgroup(); err == nil {
		consider(int64(min(share, Unlimited)), "its container or cgroup")
	}
	consider(rlimit(unix.RLIMIT_DATA), "ulimit -d")
	if addressSpace := rlimit(unix.RLIMIT_AS); addressSpace != Unlimited {
		consider(addressSpace-reservedAddressSpace(), "ulimit -v, which counts mapped files too")
	}
	return tightest
}

// AllocationsCanFail is true under ulimit -d or -v, and with strict overcommit.
// Otherwise every allocation succeeds, and the kernel kills a process that uses too much.
func AllocationsCanFail() bool {
	if rlimit(unix.RLIMIT_DATA) != Unlimited || rlimit(unix.RLIMIT_AS) != Unlimited {
		return true
	}
	mode, _ := os.ReadFile("/proc/sys/vm/overcommit_memory") // without /proc, assume the default
	return bytes.HasPrefix(mode, []byte("2"))
}

func rlimit(resource int) int64 {
	var limit unix.Rlimit
	if err := unix.Getrlimit(resource, &limit); err != nil {
		return Unlimited
	}
	return int64(min(limit.Cur, Unlimited))
}

// reservedAddressSpace is what the process has mapped besides its data: code, files and the runtime's reservations.
func reservedAddressSpace() int64 {
	statm, _ := os.ReadFile("/proc/self/statm") // without /proc, nothing counts as reserved
	var total, data, skipped int64
	_, _ = fmt.Sscan(string(statm), &total, &skipped, &skipped, &skipped, &skipped, &data)
	return (total - data) * int64(os.Getpagesize())
}
