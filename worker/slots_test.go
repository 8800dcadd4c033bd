package worker

import "testing"

func TestSlotsFollowMemory(t *testing.T) {
	const GiB = 1 << 30
	for _, c := range []struct {
		cores  int
		memory int64
		want   int
	}{{1, 16 * GiB, 2}, {64, 512 * GiB, 16}, {64, 4 * GiB, 4}, {64, GiB / 2, 1}} {
		if got := defaultSlots(c.cores, c.memory); got != c.want {
			t.Errorf("%d cores with %d bytes get %d slots, want %d", c.cores, c.memory, got, c.want)
		}
	}
}
