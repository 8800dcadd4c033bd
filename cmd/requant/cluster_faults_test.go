//go:build cluster

package main

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/requant-project/requant/job"
)

// unitsToFreezeIn keeps a job from ending before a busy test has caught it inside a unit.
const unitsToFreezeIn = 200

// freezeInMidUnit stops a worker while it is writing a shard, and returns the path that the unit's record will have.
func freezeInMidUnit(working *process, output string) (record string) {
	working.t.Helper()
	inUnit := func() bool {
		for _, shard := range must(filepath.Glob(filepath.Join(workFolder(output), "units-*", "*.safetensors")))(working.t) {
			if record = filepath.Join(filepath.Dir(shard), filepath.Base(shard)[:5]+".json"); !exists(record) {
				return true
			}
		}
		return false
	}
	working.until("get frozen in a unit", func() bool {
		// Looking before each stop keeps the tries many, and likely to hit.
		if !inUnit() || len(finishedUnits(output)) < 2 {
			return false
		}
		working.signal(syscall.SIGSTOP)
		time.Sleep(20 * time.Millisecond) // for every thread to stop
		if inUnit() {
			return true
		}
		working.signal(syscall.SIGCONT)
		return false
	})
	return record
}

func TestClusterBlockOutlivesTheWorkerThatItFollows(t *testing.T) {
	s := newSandbox(t)
	command := func(output string) []string {
		return conversion(sample, s.path(output), "awq", "--calibration-samples", "32")
	}
	s.run(0, command("undisturbed")...)
	s.devServer()
	leader := s.worker()
	id := s.submit(command("out")...)
	server := s.connect()
	// The second block is scheduled once the first has saved one of its four batches.
	leader.until("schedule a second block", func() bool {
		described := must(server.DescribeWorkflowExecution(t.Context(), id, ""))(t)
		blocks := 0
		for _, pending := range described.GetPendingActivities() {
			if pending.GetActivityType().GetName() == job.ActivityCalibrateBlock {
				blocks++
			}
		}
		return blocks > 1
	})
	leader.kill()
	s.worker()
	s.run(0, "status", id, "--wait")
	sameOutput(t, s.path("undisturbed"), s.path("out"))
}

func TestClusterFrozenWorkerWakesHarmlessly(t *testing.T) {
	t.Parallel()
	for name, afterTheJob := range map[string]bool{"after its retry": false, "after the job": true} {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			source, output := s.plainSource("source", unitsToFreezeIn, 1<<18), s.path("out")
			s.run(0, conversion(source, "undisturbed", "f32", oneTensorEach)...)
			s.devServer()
			frozen := s.worker()
			command := s.start(conversion(source, output, "f32", oneTensorEach)...)
			record := freezeInMidUnit(frozen, output)
			s.worker()
			command.until("retry the frozen unit", func() bool { return exists(record) || exists(output) })
			if afterTheJob {
				command.exits(0)
			}
			// Draining lets the stale attempt run to its end.
			frozen.signal(syscall.SIGCONT).signal(syscall.SIGTERM).exits(0)
			command.exits(0)
			sameOutput(t, s.path("undisturbed"), output)
			absent(t, workFolder(output))
		})
	}
}

func TestClusterRefusesASourceThatChangesInMidJob(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(t testing.TB, path string){
		"truncated": func(t testing.TB, path string) { check(t, os.Truncate(path, 1<<16)) },
		"replaced": func(t testing.TB, path string) {
			other := readTensors(t, path)
			for _, stored := range other {
				stored.Data[0] ^= 1
			}
			other.write(t, path+".new")
			check(t, os.Rename(path+".new", path))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			source, output := s.plainSource("source", unitsToFreezeIn, 1<<18), s.path("out")
			server := s.serve()
			command := s.start(conversion(source, output, "f32", oneTensorEach)...)
			freezeInMidUnit(server, output)
			change(t, filepath.Join(source, "model.safetensors"))
			server.signal(syscall.SIGCONT)
			command.exits(exitFailed).says(source)
			absent(t, output)
			if len(finishedUnits(output)) == 0 {
				t.Error("the finished units are gone, though another worker might see the source unchanged")
			}
			s.run(0, conversion(sample, "next", "nf4")...) // the worker is none the worse
		})
	}
}

func TestClusterWorkerThatCannotSeeTheJobSaysSo(t *testing.T) {
	s := newSandbox(t)
	source, output := s.plainSource("source", unitsToFreezeIn, 1<<18), s.path("out")
	s.devServer()
	first := s.worker()
	command := conversion(source, output, "f32", oneTensorEach)
	follower := s.start(command...)
	freezeInMidUnit(first, output)
	first.signal(syscall.SIGCONT).signal(syscall.SIGTERM).exits(0)

	check(t, os.Rename(workFolder(output), s.path("unmounted")))
	s.worker()
	follower.exits(exitFailed).says("cannot see the job's work folder")
	check(t, os.Rename(s.path("unmounted"), workFolder(output)))
	s.run(0, command...).says("from an earlier run")
}

func TestClusterCancelsAJobWhoseWorkerIsDead(t *testing.T) {
	s := newSandbox(t)
	hub := s.heldHub()
	s.devServer()
	first := s.worker()
	id := s.submit(conversion(hubModel, "out", "nf4")...)
	hub.holds(first)
	first.kill()
	s.worker()
	s.start("cancel", id)
	s.run(exitFailed, "status", id, "--wait").says("was cancelled")
	absent(t, s.path("out"), workFolder(s.path("out")))
}

func TestClusterStallOfTheServerCostsNoRetry(t *testing.T) {
	s := newSandbox(t)
	hub, server := s.heldHub(), s.devServer()
	working := s.worker("--json")
	command := s.start(conversion(hubModel, "out", "nf4")...)
	hub.holds(working)
	server.signal(syscall.SIGSTOP)
	time.Sleep(2 * time.Second) // longer than the SDK waits for a heartbeat, and well short of its timeout
	server.signal(syscall.SIGCONT)
	hub.release()
	if command.exits(0); strings.Contains(working.stderr.String(), `"outcome":"interrupted"`) {
		t.Errorf("the stall stopped an activity: %v", working)
	}
}

func TestClusterSuspendedCommandLosesNoWork(t *testing.T) {
	s := newSandbox(t)
	hub := s.heldHub()
	command := s.start(conversion(hubModel, "out", "nf4", "--json", "--verbose")...)
	hub.holds(command)
	time.Sleep(job.LocalHeartbeatTimeout + time.Second) // by then the server has the timeout's timer in memory
	command.signal(syscall.SIGSTOP)
	time.Sleep(job.LocalHeartbeatTimeout + time.Second)
	command.signal(syscall.SIGCONT)
	time.Sleep(2 * time.Second) // for the server to notice, if it is going to
	hub.release()
	if command.exits(0); strings.Contains(command.stderr.String(), `"attempt":2`) {
		t.Errorf("Ctrl-Z cost a retry: %v", command)
	}
}
