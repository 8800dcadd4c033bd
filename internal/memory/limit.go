// Package memory finds the limits on this process's memory, and reports running out of it in one line.
package memory

import (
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
	consider := func(bytes int64, source string) {
		if bytes < tightest.Bytes {
			tightest = Limit{max(bytes, 0), source}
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
