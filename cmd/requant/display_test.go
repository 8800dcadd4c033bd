package main

import (
	"strings"
	"testing"
	"time"

	"github.com/requant-project/requant/client"
)

func TestMeterForgetsTheBurstOfAResumedJob(t *testing.T) {
	const megabyte = 1_000_000
	var m rateMeter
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

func TestMeterStartsAgainAfterARetry(t *testing.T) {
	var m rateMeter
	var got string
	start := time.Now()
	for second, done := range []int64{50, 60, 0, 10} {
		got = m.describe(start.Add(time.Duration(second)*time.Second), done, 100, false)
	}
	if want := ", 9 s left"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestPrivateServerIsNeverWaitedFor(t *testing.T) {
	for private, want := range map[bool]string{true: "", false: "Waiting: no worker is answering.\n"} {
		var text strings.Builder
		d := &display{out: &text, printed: map[string]bool{}, private: private}
		d.show(&client.Snapshot{Waiting: "no worker is answering"})
		if text.String() != want {
			t.Errorf("private %t: got %q, want %q", private, &text, want)
		}
	}
}

func TestCountHasThreeDigits(t *testing.T) {
	for parameters, want := range map[int64]string{0: "0", 999: "999", 134_515_008: "135M", 999_600_000: "1B",
		8_030_261_248: "8.03B"} {
		if got := formatCount(parameters); got != want {
			t.Errorf("%d gives %q, want %q", parameters, got, want)
		}
	}
}
