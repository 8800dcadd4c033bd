package ui

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
)

const (
	defaultPageSize = "25"
	maxPageSize     = 200
	// progressTimeout is how long a list waits for the workers to say how far its running jobs are.
	progressTimeout = 750 * time.Millisecond
)

// jobRow is a row of the list of jobs.
type jobRow struct {
	client.Summary
	Progress *progress `json:"progress,omitempty"`
}

type progress struct {
	Phase   job.Phase `json:"phase"`
	Done    int64     `json:"done"`
	Total   int64     `json:"total"`
	Waiting string    `json:"waiting,omitempty"`
}

func (s *server) list(r *http.Request) (any, error) {
	query := r.URL.Query()
	size, err := strconv.Atoi(cmp.Or(query.Get("size"), defaultPageSize))
	if err != nil || size < 1 || size > maxPageSize {
		return nil, &job.UsageError{Flag: "size", Problem: fmt.Sprintf("must be between 1 and %d", maxPageSize)}
	}
	next, err := base64.RawURLEncoding.DecodeString(query.Get("next"))
	if err != nil {
		return nil, &job.UsageError{Flag: "next", Problem: "must come from the page before"}
	}
	filter := client.Filter{State: client.State(query.Get("state")), Text: query.Get("q")}
	found, err := s.Jobs.Search(r.Context(), filter, size, next)
	if err != nil {
		return nil, err
	}
	return struct {
		Jobs []jobRow `json:"jobs"`
		Next string   `json:"next,omitempty"`
	}{s.withProgress(r.Context(), found.Jobs), base64.RawURLEncoding.EncodeToString(found.Next)}, nil
}

// withProgress leaves out the progress of a job whose worker is slow or gone.
func (s *server) withProgress(ctx context.Context, summaries []client.Summary) []jobRow {
	ctx, cancel := context.WithTimeout(ctx, progressTimeout)
	defer cancel()
	var queries errgroup.Group
	queries.SetLimit(8)
	rows := make([]jobRow, len(summaries))
	for i, summary := range summaries {
		rows[i].Summary = summary
		if summary.State != client.StateRunning {
			continue
		}
		queries.Go(func() error {
			if now, err := s.Jobs.Status(ctx, summary.Ref); err == nil && (now.Phase != "" || now.Waiting != "") {
				rows[i].Progress = &progress{Phase: now.Phase, Done: now.Done, Total: now.Total, Waiting: now.Waiting}
			}
			return nil
		})
	}
	_ = queries.Wait() // none of them fails
	return rows
}

func refOf(r *http.Request) client.Ref {
	return client.Ref{ID: r.PathValue("id"), Run: r.URL.Query().Get("run")}
}

func (s *server) status(r *http.Request) (any, error) { return s.Jobs.Status(r.Context(), refOf(r)) }

func (s *server) submit(r *http.Request) (any, error) {
	request, err := readRequest(r)
	if err != nil {
		return nil, err
	}
	if err := s.resolve(r.Context(), request); err != nil {
		return nil, err
	}
	if err := request.Normalize(); err != nil {
		return nil, err
	}
	ref, attached, err := s.Jobs.Submit(r.Context(), request.Request)
	return map[string]any{"id": ref.ID, "run": ref.Run, "attached": attached}, err
}

// cancel checks the run, since a page left open may show an earlier job with the same id.
func (s *server) cancel(r *http.Request) (any, error) {
	snapshot, err := s.Jobs.Status(r.Context(), refOf(r))
	if err != nil {
		return nil, err
	}
	if snapshot.State != client.StateRunning {
		return nil, newProblem(http.StatusConflict, "the job has already ended")
	}
	return snapshot.Ref, s.Jobs.Cancel(r.Context(), snapshot.ID)
}

func (s *server) delete(r *http.Request) (any, error) {
	count, err := s.Jobs.Delete(r.Context(), refOf(r))
	return map[string]any{"id": refOf(r).ID, "deleted": count}, err
}

func (s *server) workers(r *http.Request) (any, error) {
	workers, err := s.Jobs.Workers(r.Context())
	return map[string]any{"workers": workers}, err
}
