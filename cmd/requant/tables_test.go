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

// peaksUntilExit follows the sizes in a process's status, such as VmHWM, and returns the largest of each.
// Its resource usage would not do, since that starts from what the test process held.
func (p *process) peaksUntilExit() map[string]job.ByteSize {
	size, peaks := regexp.MustCompile(`(\w+):\s*(\d+) kB`), map[string]job.ByteSize{}
	for ; !p.hasExited(); time.Sleep(10 * time.Millisecond) {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.command.Process.Pid)) // it may just have ended
		for _, match := range size.FindAllStringSubmatch(string(status), -1) {
			peaks[match[1]] = max(peaks[match[1]], job.ByteSize(must(strconv.Atoi(match[2]))(p.t))<<10)
		}
	}
	return peaks
}

func TestNoStepLoadsGemmasTablesWhole(t *testing.T) {
	const vocabulary, width = 1 << 18, 512
	const table = job.ByteSize(2 * vocabulary * width)
	s := newSandbox(t)
	s.env["GOMAXPROCS"] = "2" // each thread holds a few chunks of a tensor
	check(t, fixture.Spec{Family: "gemma4_text", Keys: fixture.Keys{
		"vocab_size": vocabulary, "hidden_size": width, "tie_word_embeddings": true,
		"vocab_size_per_layer_input": vocabulary, "hidden_size_per_layer_input": width / 4,
	}}.Write(s.path("source")))
	writeFile(t, s.path("source", "tokenizer.json"), readFile(t, filepath.Join(sample, "tokenizer.json")))

	// Little text keeps the logits, which are as wide as a table is long, small beside it.
	const text = "The harbour froze in the winter of that year, and the mail came over the ice on sledges."
	writeFile(t, s.path("short.txt"), text)
	running := s.start("convert", "source", "out", "--to", "awq", "--target-kl", "10", "--tune", "2",
		"--calibration", "short.txt", "--samples", "1", "--seq-len", "8")
	peaks := running.peaksUntilExit()
	running.exits(0)
	if verdict := readReport(t, s.path("out")); verdict.Search == nil || !verdict.GradientCheck.Passed {
		t.Errorf("want a search and a gradient check: %+v", verdict)
	}
	// A whole table would be mapped as it is stored, or decoded to twice that.
	mapped, resident := peaks["RssFile"], peaks["VmHWM"]
	t.Logf("the job held %v, and mapped %v of it; each table has %v", resident, mapped, table)
	if mapped == 0 || mapped >= table || resident >= 2*table {
		t.Error("a table was loaded whole")
	}
}
