//go:build cluster

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest/fixture"
)

func timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

// BenchmarkClusterPlan times the whole `requant plan` of 90,000 tensors. The target is 2 s.
func BenchmarkClusterPlan(b *testing.B) {
	s := newSandbox(b)
	check(b, fixture.DeepSeekV3().Write(s.path("source")))
	for b.Loop() {
		s.run(0, "plan", "source", "--to", "bf16")
	}
	b.ReportMetric(b.Elapsed().Seconds()/float64(b.N), "s/plan")
}

// BenchmarkClusterSecondWorker gives the same jobs to one worker on one core, then to two. The target is 1.7x.
func BenchmarkClusterSecondWorker(b *testing.B) {
	if runtime.NumCPU() < 2 {
		b.Skip("this needs two cores")
	}
	const count = 24
	s := newSandbox(b)
	s.devServer()
	jobs, checks := client.New(s.connect()), job.Checks{Text: s.longText(), Samples: 48}
	var times []time.Duration
	for core := range 2 {
		s.launch("taskset", "-c", fmt.Sprint(core), must(os.Executable())(b), "worker", "--allow", s.dir, "--allow",
			sample).says("Worker started")
		times = append(times, timed(func() { s.convertAtOnce(jobs, fmt.Sprint("out", core, "-"), count, checks) }))
	}
	reportSpeedUp(b, times)
}

// BenchmarkClusterParallelBlocks gives one AWQ job, with the default calibration tokens, to one worker on
// one core, then to two. The target is 1.6x.
func BenchmarkClusterParallelBlocks(b *testing.B) {
	if runtime.NumCPU() < 2 {
		b.Skip("this needs two cores")
	}
	s := newSandbox(b)
	keys := fixture.Keys{"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 6}
	check(b, fixture.Spec{Keys: keys}.Write(s.path("source")))
	writeFile(b, s.path("source", "tokenizer.json"), readFile(b, filepath.Join(sample, "tokenizer.json")))
	s.devServer()
	text := s.longText()
	var times []time.Duration
	for core := range 2 {
		s.launch("taskset", "-c", fmt.Sprint(core), must(os.Executable())(b), "worker", "--allow", s.dir).says("Worker started")
		command := []string{"convert", s.path("source"), s.path(fmt.Sprint("out", core)), "--to", "awq", "--calibration", text}
		times = append(times, timed(func() { s.run(0, append(command, "--text", text)...) }))
	}
	sameOutput(b, s.path("out0"), s.path("out1"))
	reportSpeedUp(b, times)
}

func reportSpeedUp(b *testing.B, times []time.Duration) {
	b.ReportMetric(times[0].Seconds(), "s/one-worker")
	b.ReportMetric(times[1].Seconds(), "s/two-workers")
	b.ReportMetric(times[0].Seconds()/times[1].Seconds(), "speed-up")
}

// BenchmarkClusterOrchestration finds the share of a 30-second job of 14 or so shards in which no
// activity runs, from the start of the command to its end. The target is 5%.
func BenchmarkClusterOrchestration(b *testing.B) {
	for _, where := range []string{"private", "dev-server"} {
		b.Run(where, func(b *testing.B) {
			s := newSandbox(b)
			text := s.longText()
			var logger *process
			convert := func(samples int) time.Duration {
				args := []string{"convert", sample, "out", "--overwrite", "--to", "nf4", "--max-shard-size", "150KB", "--text",
					text, "--samples", fmt.Sprint(samples)}
				return timed(func() { logger = s.run(0, append(args, "--json", "--verbose")...) })
			}
			const few, more = 16, 144
			short, long := convert(few), convert(more)
			samples := few + int((more-few)*(30*time.Second-short)/(long-short))
			var whole time.Duration
			if where == "private" {
				whole = convert(samples)
			} else {
				s.devServer()
				working := s.worker("--json")
				whole, logger = convert(samples), working
			}
			b.ReportMetric(whole.Seconds(), "s/job")
			b.ReportMetric(100*(1-logger.timeInActivities().Seconds()/whole.Seconds()), "%-overhead")
		})
	}
}

// timeInActivities is how long at least one activity was running, by a worker's JSON log.
func (p *process) timeInActivities() (busy time.Duration) {
	var spans [][2]time.Time
	for line := range strings.Lines(p.stderr.String()) {
		var entry struct {
			Time    time.Time
			Msg     string
			Seconds float64
		}
		if json.Unmarshal([]byte(line), &entry) == nil && entry.Msg == "Activity ended" {
			spans = append(spans, [2]time.Time{entry.Time.Add(-time.Duration(entry.Seconds * float64(time.Second))), entry.Time})
		}
	}
	slices.SortFunc(spans, func(a, b [2]time.Time) int { return a[0].Compare(b[0]) })
	var covered time.Time
	for _, span := range spans {
		if span[1].After(covered) {
			busy += min(span[1].Sub(span[0]), span[1].Sub(covered))
			covered = span[1]
		}
	}
	return busy
}
