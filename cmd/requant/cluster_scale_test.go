//go:build cluster

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest/fixture"
)

// The sizes at which Temporal starts to warn. Its hard limits are four to five times as much.
const (
	warnPayloadBytes  = 512 << 10
	warnHistoryBytes  = 10 << 20
	warnHistoryEvents = 10 << 10
)

// convertWithinLimits runs a job on a server with default limits, and returns how many runs it took.
func (s *sandbox) convertWithinLimits(command []string) (runs int) {
	s.devServer()
	s.worker("--slots", "4")
	ref := decode[client.Ref](s.run(0, append(command, "--detach", "--json")...))
	s.run(0, "status", ref.ID, "--wait")
	connection := s.connect()
	for ; ref.Run != ""; runs++ {
		history, largest := s.history(connection, ref), 0
		for _, event := range history.Events {
			largest = max(largest, proto.Size(event))
			ref.Run = event.GetWorkflowExecutionContinuedAsNewEventAttributes().GetNewExecutionRunId()
		}
		s.t.Logf("run %d: %d events, %v in all, the largest %v", runs+1, len(history.Events),
			job.ByteSize(proto.Size(history)), job.ByteSize(largest))
		if len(history.Events) > warnHistoryEvents || proto.Size(history) > warnHistoryBytes || largest > warnPayloadBytes {
			s.t.Error("that is past the size at which Temporal warns")
		}
	}
	return runs
}

func TestClusterConvertsTheStructureOfDeepSeekV3(t *testing.T) {
	s := newSandbox(t)
	check(t, fixture.DeepSeekV3().Write(s.path("source")))
	planned := decode[job.Overview](s.run(0, "plan", "source", "--to", "bf16", "--json"))
	const shards = 163
	s.convertWithinLimits(conversion("source", "out", "bf16", "--max-shard-size", fmt.Sprint(planned.OutputBytes/shards)))
	written := decode[inspection](s.run(0, "inspect", "out", "--json"))
	if checked := readReport(t, s.path("out")).Weights.Checked; written.Shards < shards || checked < 45_000 ||
		checked != len(written.Tensors) {
		t.Errorf("%d weights were read back, of %d in %d shards", checked, len(written.Tensors), written.Shards)
	}
}

func TestClusterConvertsTwoThousandShards(t *testing.T) {
	const shards = 2000
	s := newSandbox(t)
	source := s.plainSource("source", shards, 64)
	all, index := readTensors(t, source), map[string][]safetensors.Info{}
	check(t, os.Remove(filepath.Join(source, "model.safetensors")))
	for name, stored := range all {
		file := checkpoint.WeightNames("").Shard(len(index), shards, ".safetensors")
		tensors{name: stored}.write(t, filepath.Join(source, file))
		index[file] = []safetensors.Info{stored.Info}
	}
	writeFile(t, filepath.Join(source, checkpoint.IndexName), string(checkpoint.Index(index)))

	if runs := s.convertWithinLimits(conversion(source, "out", "bf16", oneTensorEach)); runs < 2 {
		t.Error("the job never continued as new")
	}
	written := readTensors(t, s.path("out"))
	for name, stored := range all {
		if string(written[name].Data) != string(stored.Data) {
			t.Fatalf("%s differs from its source", name)
		}
	}
	if files := must(filepath.Glob(s.path("out", "*.safetensors")))(t); len(files) != shards {
		t.Errorf("the output has %d shards", len(files))
	}
}

// peakMemory is the most that a running process has had resident.
func (p *process) peakMemory() job.ByteSize {
	status := readFile(p.t, fmt.Sprintf("/proc/%d/status", p.command.Process.Pid))
	return job.ByteSize(must(strconv.Atoi(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindStringSubmatch(status)[1]))(p.t)) << 10
}

// convertAtOnce submits jobs for the sample, and waits until all have passed.
func (s *sandbox) convertAtOnce(jobs *client.Client, prefix string, count int, checks job.Checks) {
	var refs []client.Ref
	for i := range count {
		ref, _, err := jobs.Convert(s.t.Context(), job.Convert{Source: sample, Output: s.path(fmt.Sprint(prefix, i)),
			Encoding: job.Encoding{To: job.ToNF4}, Checks: checks})
		check(s.t, err)
		refs = append(refs, ref)
	}
	for _, ref := range refs {
		must(jobs.Wait(s.t.Context(), ref))(s.t)
	}
}

func TestClusterFinishesFiftyJobsInBoundedMemory(t *testing.T) {
	const count = 50
	s := newSandbox(t)
	s.devServer()
	working, jobs, checks := s.worker("--slots", "2"), client.New(s.connect()), job.Checks{Samples: 1, SeqLen: 32}
	s.convertAtOnce(jobs, "alone", 1, checks)
	alone := working.peakMemory()
	s.convertAtOnce(jobs, "out", count, checks)
	for i := range count {
		sameOutput(t, s.path("alone0"), s.path(fmt.Sprint("out", i)))
	}
	peak := working.peakMemory()
	if t.Logf("the worker's peak memory: %v after one job, %v after %d at once", alone, peak, count); peak > 2*alone {
		t.Error("memory grows with the number of jobs")
	}
}
