package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest/fixture"
)

// peakUntilExit follows the most that a process has had resident. Its resource usage would not do,
// since that starts from what the test process held.
func (p *process) peakUntilExit() (peak job.ByteSize) {
	highWater := regexp.MustCompile(`VmHWM:\s*(\d+)`)
	for ; !p.hasExited(); time.Sleep(5 * time.Millisecond) {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.command.Process.Pid)) // it may just have ended
		if match := highWater.FindSubmatch(status); match != nil {
			peak = job.ByteSize(must(strconv.Atoi(string(match[1])))(p.t)) << 10
		}
	}
	return peak
}

func TestNoStepLoadsGemmasTablesWhole(t *testing.T) {
	const vocabulary, width = 1 << 18, 1024
	const table = job.ByteSize(2 * vocabulary * width)
	s := newSandbox(t)
	s.env["GOMAXPROCS"] = "2" // each thread holds a few chunks of a tensor
	check(t, fixture.Spec{Family: "gemma4_text", Keys: fixture.Keys{
		"vocab_size": vocabulary, "hidden_size": width, "tie_word_embeddings": true,
		"vocab_size_per_layer_input": vocabulary, "hidden_size_per_layer_input": width / 4,
	}}.Write(s.path("source")))
	writeFile(t, s.path("source", "tokenizer.json"), readFile(t, filepath.Join(sample, "tokenizer.json")))

	running := s.start("convert", "source", "out", "--to", "awq", "--target-kl", "10", "--tune", "2",
		"--calibration-samples", "4", "--samples", "1", "--seq-len", "8")
	peak := running.peakUntilExit()
	running.exits(0)
	if verdict := readReport(t, s.path("out")); verdict.Search == nil || !verdict.GradientCheck.Passed {
		t.Errorf("want a search and a gradient check: %+v", verdict)
	}
	t.Logf("the peak is %v, and each table has %v", peak, table)
	if peak == 0 || peak >= table {
		t.Errorf("the job held %v, and each table has %v", peak, table)
	}
}
