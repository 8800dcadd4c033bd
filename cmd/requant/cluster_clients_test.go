//go:build cluster

package main

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
)

func TestClusterTakesJobsFromTheStockCommand(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*sandbox) *process{
		"dev server":    func(s *sandbox) *process { s.devServer(); return s.worker() },
		"requant serve": func(s *sandbox) *process { return s.serve() },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			hub := s.heldHub()
			working := start(s)
			submit := func(status int, verb, id, more string) *process {
				request := fmt.Sprintf(`{"source": %q, "output": %q, "to": "nf4", %s}`, hubModel, s.path(id), more)
				return s.temporal(status, "workflow", verb, "--type", "Convert", "--task-queue", "requant", "--workflow-id", id,
					"--input", request)
			}
			submit(1, "execute", "typo", `"sample": 1`).says(`unknown field`, "sample")

			submit(0, "start", "cancelled", `"validate": "weights"`)
			hub.holds(working)
			s.temporal(0, "workflow", "query", "--workflow-id", "cancelled", "--type", job.QueryStatus).says(`"phase":"plan"`)
			writeFile(t, s.path("running.json"), s.historyJSON("cancelled"))
			s.run(0, "replay", "running.json").says("can take the job over")
			replaceIn(t, s.path("running.json"), `"Plan"`, `"Publish"`)
			s.run(exitFailed, "replay", "running.json").says("does not replay")
			s.temporal(0, "workflow", "cancel", "--workflow-id", "cancelled")
			s.run(exitFailed, "status", "cancelled", "--wait").says("was cancelled")
			absent(t, s.path("cancelled"), workFolder(s.path("cancelled")))

			hub.release()
			submit(0, "execute", "out", `"samples": 1, "seq-len": 32`).says(`"passed":true`)
			if tokens := readReport(t, s.path("out")).Tokens; tokens != 32 {
				t.Errorf("the job was validated on %d tokens, not the 32 that it asked for", tokens)
			}
			s.run(0, "jobs").says("out ", "cancelled", "typo")
		})
	}
}

func TestClusterTakesJobsFromTheSDKExample(t *testing.T) {
	s := newSandbox(t)
	if output, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", s.path("submit"),
		"../../examples/submit").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	s.serve()
	s.launch(s.path("submit"), sample, s.path("out"), "nf4").exits(0).says("Published " + s.path("out"))
	s.launch(s.path("submit"), sample, s.path("out"), "nf4").exits(1).says("Refused: ", "not empty")
}

func TestClusterDeletesEveryRunOfAJob(t *testing.T) {
	s := newSandbox(t)
	s.devServer("limit.historyCount.suggestContinueAsNew=30", `history.transferProcessorUpdateAckInterval="1s"`)
	s.temporal(0, "operator", "namespace", "create", "--namespace", "models")
	s.env["TEMPORAL_NAMESPACE"] = "models"
	working := s.worker()
	command := briefly("convert", sample, "out", "--to", "awq", "--calibration-samples", "2", "--detach", "--json")
	first := decode[client.Ref](s.run(0, command...))
	s.run(0, "status", first.ID, "--wait")
	countRuns := func() int { return len(decode[[]any](s.temporal(0, "workflow", "list", "--output", "json"))) }
	working.until("list the job's runs", func() bool { return countRuns() > 1 })
	s.run(0, "delete", first.ID, "--run", first.Run).says("Deleted 1 job")
	working.until("delete every run", func() bool { return countRuns() == 0 })
}
