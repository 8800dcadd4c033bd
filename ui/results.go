package ui

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net/http"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/report/htmlreport"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// maxSavedBytes bounds a report or table read from an output. That of the largest model is a few megabytes.
const maxSavedBytes = 64 << 20

var errNoReport = newProblem(http.StatusNotFound,
	"the job has no report: it is still running, or it ended before the verdict")

// result joins the report that Temporal holds with the tensor table in the job's folder, unless a later run replaced
// it.
func (s *server) result(ctx context.Context, snapshot *client.Snapshot) (htmlreport.Result, error) {
	if snapshot.Result == nil {
		return htmlreport.Result{}, errNoReport
	}
	verdict, err := report.Parse(snapshot.Result.Report)
	if err != nil {
		return htmlreport.Result{}, err
	}
	result := htmlreport.Result{Report: verdict}
	if snapshot.Kind == job.WorkflowValidate {
		result.NoTensors = "A validation writes no files, so it keeps no figures for each tensor."
		if verdict.Passed {
			_, result.Location, _ = snapshot.Subject()
		}
		return result, nil
	}
	folder := storage.Dir(snapshot.Result.ReportPath)
	if result.Tensors, err = s.readTensors(ctx, folder, verdict.Run); err != nil {
		result.NoTensors = fmt.Sprintf("The figures for each tensor were saved in %s, but %v.", folder, err)
	}
	if !errors.Is(err, errReplaced) && !errors.Is(err, errGone) {
		result.Location = snapshot.Result.Output
	}
	return result, nil
}

var (
	errGone     = errors.New("they have since been moved or deleted")
	errReplaced = errors.New("another run has since replaced them")
)

func (s *server) readTensors(ctx context.Context, folder, run string) ([]report.Tensor, error) {
	// The report is read last, so that a folder replaced meanwhile is noticed.
	table, err := s.readSaved(ctx, storage.Join(folder, report.TableName))
	if err != nil {
		return nil, err
	}
	saved, err := s.readSaved(ctx, storage.Join(folder, report.FileName))
	if err != nil {
		return nil, err
	}
	if there, err := report.Parse(saved); err != nil || there.Run != run {
		return nil, errReplaced
	}
	return report.ParseTable(table)
}

func (s *server) readSaved(ctx context.Context, path string) ([]byte, error) {
	if !s.mayRead(path) {
		return nil, errUnreadable
	}
	entry, err := s.Opener.Store.Stat(ctx, path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, errGone
	case err != nil:
		return nil, err
	case entry.IsDir || entry.Size == 0 || entry.Size > maxSavedBytes:
		return nil, fmt.Errorf("%s is no longer what requant wrote", entry.Name)
	}
	return storage.ReadFile(ctx, s.Opener.Store, path)
}

func (s *server) report(r *http.Request) (any, error) {
	snapshot, err := s.Jobs.Status(r.Context(), refOf(r))
	if err != nil {
		return nil, err
	}
	if snapshot.Result == nil {
		return nil, errNoReport
	}
	return snapshot.Result.Report, nil
}

// tensorRow has the columns of the Parquet table.
type tensorRow struct {
	Name          string   `json:"name"`
	SourceFormat  string   `json:"source_format"`
	Format        string   `json:"format"`
	Elements      int64    `json:"elements"`
	Bytes         int64    `json:"bytes"`
	RelativeError *float64 `json:"relative_error"`
	MaxError      *float64 `json:"max_error"`
}

func (s *server) tensors(r *http.Request) (any, error) {
	snapshot, err := s.Jobs.Status(r.Context(), refOf(r))
	if err != nil {
		return nil, err
	}
	result, err := s.result(r.Context(), snapshot)
	if err != nil {
		return nil, err
	}
	if result.NoTensors != "" {
		return nil, newProblem(http.StatusNotFound, result.NoTensors)
	}
	rows := make([]tensorRow, len(result.Tensors))
	for i, t := range result.Tensors {
		rows[i] = tensorRow{
			t.Name, t.SourceFormat, t.Format, t.Elements, t.Bytes, finite(t.RelativeError), finite(t.MaxError),
		}
	}
	return map[string]any{"tensors": rows}, nil
}

// finite gives null for the error of a weight that is not a number, which JSON cannot hold.
func finite(value float64) *float64 {
	if math.IsNaN(value) || math.IsInf(value, 0) {
		return nil
	}
	return &value
}
