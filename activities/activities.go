// Package activities adapts the pipeline's steps to Temporal. It adds heartbeats, confines
// paths to the worker's roots, and is the one place where errors are classified.
package activities

import (
	"context"
	"io"
	"strings"
	"sync"

	"github.com/requant-project/requant/internal/memory"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/publish"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// Devices is where a worker's tensor work runs.
type Devices interface {
	// Describe says which device a request's --device means here.
	Describe(choice string) (job.Device, error)
	// Use waits until all the devices of a choice are free, and runs work on them.
	Use(ctx context.Context, choice string, work func(tensor.Group) error) error
}

// Cluster is what activities know about the Temporal server that they serve.
type Cluster interface {
	// Name is recorded in claims. It is empty for a server that ends with this process.
	Name() string
	// Running reports whether the job of a claim may still be running.
	Running(context.Context, publish.Claim) (bool, error)
	// GPUSeen reports whether a GPU worker has polled lately.
	GPUSeen(context.Context) bool
	// Signal sends a signal to the workflow of the activity that ctx belongs to.
	Signal(ctx context.Context, name string, value any) error
}

// Host holds what the activities of one process share.
type Host struct {
	Store   storage.Store
	Roots   *storage.Roots
	Cluster Cluster

	jobs  jobCache
	locks sync.Map // of output path to io.Closer, for claims that last as long as the process
}

// Close unmaps the sources that are still open, and unlocks the outputs.
func (h *Host) Close() {
	h.jobs.closeIdle()
	for path := range h.locks.Range {
		h.unlock(path)
	}
}

func (h *Host) unlock(output any) {
	if lock, held := h.locks.LoadAndDelete(output); held {
		lock.(io.Closer).Close()
	}
}

// Activities are the activities of one task queue. Each exported method is one,
// under the name that package job gives it.
type Activities struct {
	host    *Host
	devices Devices
}

// On returns a host's activities with tensor work on devices.
func (h *Host) On(devices Devices) *Activities { return &Activities{host: h, devices: devices} }

// DescribeDevice says what would run a job's tensor work.
func (a *Activities) DescribeDevice(ctx context.Context, choice string) (job.Device, error) {
	device, err := a.devices.Describe(choice)
	return device, classify(ctx, err, job.Heartbeat{})
}

// addDevices tells the workflow where a job's tensor work could run. It refuses a job too large for this worker.
func (a *Activities) addDevices(ctx context.Context, choice string, checks *job.Prepared) (err error) {
	checks.GPUSeen = choice == job.DefaultDevice && a.host.Cluster.GPUSeen(ctx)
	if checks.CPU, err = a.devices.Describe(choice); err != nil {
		return err
	}
	// Otherwise the job would wait for a GPU worker, without a word on why this is none.
	if choice != job.DefaultDevice && checks.CPU.Hint != "" && !a.host.Cluster.GPUSeen(ctx) {
		return job.Refuse("%s", strings.TrimSuffix(checks.CPU.Hint, "."))
	}
	if choice == "cpu" || choice == job.DefaultDevice && !checks.GPUSeen {
		if err := checkMemory(*checks, memory.ProcessLimit()); err != nil {
			return err
		}
	}
	return checkTempDir(ctx, checks.TempBytes)
}
