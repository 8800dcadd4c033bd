// Package ui serves the web pages and the JSON API. It keeps nothing: jobs are in
// Temporal, and the figures of each tensor are in the job's output folder.
package ui

import (
	"context"
	"net/http"

	"golang.org/x/sync/semaphore"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/source"
)

// Jobs is what the UI needs of a *client.Client.
type Jobs interface {
	Submit(context.Context, job.Request) (ref client.Ref, attached bool, err error)
	Search(ctx context.Context, filter client.Filter, size int, next []byte) (client.Page, error)
	Status(context.Context, client.Ref) (*client.Snapshot, error)
	Cancel(ctx context.Context, id string) error
	Delete(context.Context, client.Ref) (count int, err error)
	Workers(context.Context) ([]client.Worker, error)
}

// Options configures a UI.
type Options struct {
	Jobs Jobs
	// Opener reads sources for plans, and tensor tables for results.
	Opener source.Opener
	// Cluster says that the workers are elsewhere. Paths are then theirs to judge, and the UI
	// reads only under Opener.Roots: nothing if there are none, and nothing from the Hub.
	Cluster bool
	// Device describes where a job would run, for the plan's estimate of time. It may be nil.
	Device func(choice string) (job.Device, error)
	// Token is the secret that every request must carry.
	Token string
	// Hosts lists the names by which the UI may be reached, besides localhost and IP addresses.
	Hosts []string
}

// maxPlans is how many plans are made at once. Each holds a checkpoint's headers in memory.
const maxPlans = 2

type server struct {
	Options
	planning *semaphore.Weighted
}

// New returns the handler of the whole UI.
func New(options Options) http.Handler {
	s := &server{Options: options, planning: semaphore.NewWeighted(maxPlans)}
	routes := http.NewServeMux()
	routes.Handle("GET /{$}", page(s.jobsPage))
	routes.Handle("GET /new", page(s.newPage))
	routes.Handle("GET /jobs/{id}", page(s.jobPage))
	routes.Handle("GET /compare", page(s.comparePage))
	routes.Handle("GET /assets/", assets())
	routes.Handle("GET /api/jobs", endpoint(s.list))
	routes.Handle("POST /api/jobs", endpoint(s.submit))
	routes.Handle("GET /api/jobs/{id}", endpoint(s.status))
	routes.Handle("POST /api/jobs/{id}/cancel", endpoint(s.cancel))
	routes.Handle("POST /api/jobs/{id}/delete", endpoint(s.delete))
	routes.Handle("GET /api/jobs/{id}/report", endpoint(s.report))
	routes.Handle("GET /api/jobs/{id}/tensors", endpoint(s.tensors))
	routes.Handle("POST /api/plan", endpoint(s.plan))
	routes.Handle("GET /api/workers", endpoint(s.workers))
	routes.HandleFunc("GET /", func(w http.ResponseWriter, r *http.Request) {
		fail(w, r, newProblem(http.StatusNotFound, "there is nothing at this address"))
	})
	return s.guard(routes)
}
