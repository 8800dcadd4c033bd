package workflows

import (
	"cmp"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.temporal.io/sdk/log"

	"github.com/requant-project/requant/job"
)

func replay(history string) error {
	return Replay(log.NewStructuredLogger(slog.New(slog.DiscardHandler)), strings.NewReader(history))
}

func readHistory(t *testing.T, name string) string {
	t.Helper()
	history, err := os.ReadFile(filepath.Join("testdata", name))
	if err != nil {
		t.Fatalf("%v: `make record-histories` records it", err)
	}
	return string(history)
}

// A failure here means that this build would strand jobs that are running on an earlier one.
func TestRecordedHistoriesReplay(t *testing.T) {
	recorded, err := os.ReadDir("testdata")
	if err != nil {
		t.Fatal(err)
	}
	for _, file := range recorded {
		if err := replay(readHistory(t, file.Name())); err != nil {
			t.Errorf("%s: %v", file.Name(), err)
		}
	}
}

func TestHistoriesShowWhatTheyAreNamedFor(t *testing.T) {
	shows := map[string]string{
		"retry": `"attempt":2`, "gate": `"type":"Gate"`, "cancel": "WORKFLOW_EXECUTION_CANCELED",
		"validate": job.ActivityCompareWeights,
		"awq":      job.ActivityBackpropagate, "awq-forward-only": job.SignalFirstBatch,
		"target": job.ActivitySearch, "target-continued": "continuedExecutionRunId",
		"continued-first": "WORKFLOW_EXECUTION_CONTINUED_AS_NEW", "continued-last": "continuedExecutionRunId",
	}
	for _, target := range job.Targets {
		shows[target] = cmp.Or(shows[target], job.ActivityPublish)
	}
	for name, text := range shows {
		if !strings.Contains(readHistory(t, name+".json"), text) {
			t.Errorf("the history %s lacks %s", name, text)
		}
	}
}

func TestReorderedActivitiesFailTheReplay(t *testing.T) {
	swap := strings.NewReplacer(job.ActivityCompareForward, job.ActivityCheckGradient, job.ActivityCheckGradient,
		job.ActivityCompareForward)
	if err := replay(swap.Replace(readHistory(t, "nf4.json"))); err == nil ||
		!strings.Contains(err.Error(), "nondeterministic") {
		t.Errorf("a history with the gradient check before the forward pass gives %v", err)
	}
}

// A running job's history may end after any workflow task.
func TestUnfinishedHistoriesReplay(t *testing.T) {
	lines := strings.Split(readHistory(t, "nf4.json"), "\n")
	cuts := 0
	for i, line := range lines {
		if strings.Contains(line, "EVENT_TYPE_WORKFLOW_TASK_SCHEDULED") {
			cuts++
			if err := replay(strings.TrimSuffix(strings.Join(lines[:i+1], "\n"), ",") + "]}"); err != nil {
				t.Errorf("the first %d events: %v", i, err)
			}
		}
	}
	if cuts == 0 {
		t.Error("the history has no workflow tasks")
	}
}
