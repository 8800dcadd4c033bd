package lategc

import (
	"runtime"
	"runtime/debug"
	"testing"
	"time"
)

var garbage []byte

func collectionsAfter(megabytes int) uint32 {
	for range megabytes {
		garbage = make([]byte, 1<<20)
	}
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return memory.NumGC
}

func TestCollectingStartsLateAndThenIsAsUsual(t *testing.T) {
	if count := collectionsAfter(32); count > 0 {
		t.Errorf("%d collections in a third of the room", count)
	}
	if collectionsAfter(100) == 0 {
		t.Fatal("no collection past the limit")
	}
	for start := time.Now(); debug.SetMemoryLimit(-1) == firstCollection; time.Sleep(time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("the memory limit stays")
		}
	}
	if debug.SetGCPercent(100) < 0 {
		t.Error("collecting stays off")
	}
}
