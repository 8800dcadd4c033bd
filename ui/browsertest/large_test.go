//go:build browser

package browsertest

import (
	"context"
	"encoding/json"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/report/htmlreport"
	"github.com/requant-project/requant/formats/report/htmlreport/sample"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/ui"
)

func TestTableOfNinetyThousandTensors(t *testing.T) {
	verdict, tensors := sample.Result(118, 256)
	if len(tensors) < 90_000 {
		t.Fatalf("the sample has only %d tensors", len(tensors))
	}
	tensors[54321].Bytes = 1 << 40
	path := filepath.Join(t.TempDir(), report.PageName)
	check(t, os.WriteFile(path, must(htmlreport.Marshal(verdict, tensors))(t), 0o644))
	b := newTab(t)
	b.open("file://" + path)
	b.count("#tensors tbody tr", 15)
	b.see("#experts", "rank 241–256")
	b.look("experts")
	b.click("[data-column=bytes]")
	b.see("#tensors tbody td", tensors[54321].Name)
	b.enter("#tensors input", "layers.117. DOWN_proj")
	b.see("#tensors output", "1–15 of 256")
	b.click("[data-column=name]")
	b.click(`[data-step="1"]`)
	b.see("#tensors tbody td", "model.layers.117.mlp.experts.15.down_proj.weight")
}

// longJob stands in for a conversion that takes hours and has lost a worker.
type longJob struct {
	ui.Jobs
	polls atomic.Int64
	// calibrated makes each unit a calibrated layer.
	calibrated bool
}

func (l *longJob) Status(_ context.Context, ref client.Ref) (*client.Snapshot, error) {
	units := "kkkk" + strings.Repeat("d", 50) + "rdrr" + strings.Repeat(".", 82)
	return &client.Snapshot{
		Summary: client.Summary{
			Ref: ref, Kind: job.WorkflowConvert, State: client.StateRunning, Started: time.Now().Add(-4 * time.Minute),
			Request: json.RawMessage(`{"source": "s3://models/large-fp8", "output": "s3://models/large-bf16", "to": "bf16"}`),
		},
		Status: job.Status{Phase: job.PhaseConvert, Units: units, Sizes: make([]int64, len(units)),
			Calibrated: slices.Repeat([]bool{l.calibrated}, len(units)), Plan: &job.Overview{
				SourceFormat: "fp8", To: "bf16", Parameters: 70e9, SourceBytes: 70e9, OutputBytes: 140e9, BitsPerWeight: 16,
				Shards: len(units), DiskBytes: 140e9, MemoryBytes: 4e9,
			}},
		Done: 56e9 + l.polls.Add(1)*2e8, Total: 140e9,
		Retries: []client.Retry{{Step: "shard 55", Attempt: 2, Cause: "its worker <b>stopped</b> answering"}},
	}, nil
}

func TestProgressOfALongJob(t *testing.T) {
	server := httptest.NewServer(ui.New(ui.Options{Jobs: &longJob{}, Token: "secret"}))
	t.Cleanup(server.Close)
	b := newTab(t)
	b.open(server.URL + "/jobs/long?token=secret")
	b.see("#stages [aria-current]", "Convert")
	b.see("#units h3", "55 of 140 shards done")
	b.count(".cells .active", 3)
	b.see("#rate", "MB/s")
	b.see("#rate", "min left")
	b.see("#retries", "its worker <b>stopped</b> answering")
	b.look("running")
}

func TestProgressOfCalibrationGoesByLayers(t *testing.T) {
	server := httptest.NewServer(ui.New(ui.Options{Jobs: &longJob{calibrated: true}, Token: "secret"}))
	t.Cleanup(server.Close)
	b := newTab(t)
	b.open(server.URL + "/jobs/long?token=secret")
	b.see("#doing", "Calibrating")
	b.see("#rate", "s a layer")
}
