//go:build cluster

package main

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"
)

var (
	kills = flag.Int("kills", 8, "how many times to kill something, over all victims and formats")
	seed  = flag.Uint64("seed", 1, "picks the moments of the kills")
)

// victims each set a sandbox up, and return how to kill something and how to bring it back.
// With neither, the command itself is killed and run again.
var victims = map[string]func(*sandbox) (kill, revive func()){
	"command": func(*sandbox) (kill, revive func()) { return nil, nil },
	"worker": func(s *sandbox) (kill, revive func()) {
		s.devServer()
		running := s.worker()
		return func() { running.kill() }, func() { running = s.worker() }
	},
	"server": func(s *sandbox) (kill, revive func()) {
		server := s.devServer()
		s.worker()
		return func() { server.kill() }, server.start
	},
	"serve": func(s *sandbox) (kill, revive func()) {
		server := s.serve()
		return func() { server.kill() }, func() { server = s.serve() }
	},
}

func TestClusterLosesNothingInAKill(t *testing.T) {
	t.Parallel()
	formats := [][]string{{"--to", "nf4", "--max-shard-size", "200KB"}, {"--to", "awq", "--calibration-samples", "4"}}
	cases := len(victims) * len(formats)
	for v, victim := range slices.Sorted(maps.Keys(victims)) {
		for f, format := range formats {
			index := v*len(formats) + f
			t.Run(victim+"/"+format[1], func(t *testing.T) {
				trial := &killTrial{sandbox: newSandbox(t), format: format, random: rand.New(rand.NewPCG(*seed, uint64(index)))}
				trial.kill, trial.revive = victims[victim](trial.sandbox)
				trial.repeat((*kills + cases - 1 - index) / cases)
			})
		}
	}
}

type killTrial struct {
	*sandbox
	format       []string
	random       *rand.Rand
	kill, revive func()
	// kept counts the finished units that outlived a kill.
	kept int
}

func (k *killTrial) convert(output string) *process {
	return k.start(briefly(append([]string{"convert", sample, output}, k.format...)...)...)
}

func (k *killTrial) repeat(count int) {
	start := time.Now()
	k.convert("undisturbed").exits(0)
	undisturbed := time.Since(start)
	var resumes []time.Duration
	for attempt, span := 0, undisturbed; len(resumes) < count; attempt++ {
		output, delay := k.path(fmt.Sprint("out", attempt)), time.Duration(k.random.Float64()*float64(span))
		if resume, hit := k.disturb(output, delay); hit {
			resumes, span = append(resumes, resume.Round(100*time.Millisecond)), span*21/20
		} else {
			span = delay // the job was over by then
		}
		sameOutput(k.t, k.path("undisturbed"), output)
		absent(k.t, workFolder(output))
	}
	slices.Sort(resumes)
	k.t.Logf("%d kills, %d finished units kept; undisturbed job %.1f s; from each kill to the job's end: %v", count,
		k.kept, undisturbed.Seconds(), resumes)
}

// disturb kills the victim a while after a job has claimed its output, and sees the job through.
func (k *killTrial) disturb(output string, delay time.Duration) (resume time.Duration, hit bool) {
	defer k.watchForPartial(output)()
	command := k.convert(output)
	command.until("claim the output", func() bool { return exists(workFolder(output)) || exists(output) })
	if time.Sleep(delay); !exists(workFolder(output)) {
		command.exits(0)
		return 0, false
	}
	killed := time.Now()
	var finished map[string]string
	if k.kill != nil {
		k.kill()
		finished = finishedUnits(output)
		k.revive()
	} else {
		command.kill()
		finished = finishedUnits(output)
		if exists(output) && !exists(filepath.Join(workFolder(output), "publishing.json")) {
			// The job had ended, and was deleting its work folder.
			check(k.t, os.RemoveAll(workFolder(output)))
			return 0, false
		}
		command = k.convert(output)
	}
	// A unit that is made again gets a new record, which lasts until the work folder is deleted.
	for ; !command.hasExited(); time.Sleep(2 * time.Millisecond) {
		for path, record := range finishedUnits(output) {
			if before, wasFinished := finished[path]; wasFinished && record != before {
				k.t.Fatalf("%s was finished before the kill after %v, and yet made again", path, delay)
			}
		}
	}
	command.exits(0)
	resume = time.Since(killed)
	k.kept += len(finished)
	return resume, true
}

// watchForPartial fails the test if an output is ever seen with files missing, until stop is called.
func (k *killTrial) watchForPartial(output string) (stop func()) {
	whole := len(must(os.ReadDir(k.path("undisturbed")))(k.t))
	stopped := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() {
		for {
			if files, err := os.ReadDir(output); err == nil && len(files) != whole {
				k.t.Errorf("%s was seen with %d of its %d files", output, len(files), whole)
				return
			}
			select {
			case <-stopped:
				return
			case <-time.After(2 * time.Millisecond):
			}
		}
	})
	return func() {
		close(stopped)
		watching.Wait()
	}
}
