package main

import (
	"testing"
	"time"
)

func TestMeterForgetsTheBurstOfAResumedJob(t *testing.T) {
	const megabyte = 1_000_000
	var m meter
	start := time.Now()
	if got := m.describe(start, 0, 2000*megabyte, true); got != "" {
		t.Errorf("one reading gives %q", got)
	}
	var got string
	for second := range int64(101) {
		got = m.describe(start.Add(time.Duration(second+1)*time.Second), (1200+2*second)*megabyte, 2000*megabyte, true)
	}
	if want := ", 2.0 MB/s, 5 min left"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
