package client

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	enumspb "go.temporal.io/api/enums/v1"

	"github.com/requant-project/requant/job"
)

// Worker is a process that polls for work.
type Worker struct {
	Process  string    `json:"process"`
	Devices  []string  `json:"devices"`
	LastPoll time.Time `json:"last_poll"`
}

// pollInterval is the longest that a live worker goes without polling. The server remembers dead ones for longer.
const pollInterval = 75 * time.Second

// Workers lists the workers that have polled lately.
func (c *Client) Workers(ctx context.Context) ([]Worker, error) {
	queue, err := c.temporal.DescribeTaskQueue(ctx, job.Queue, enumspb.TASK_QUEUE_TYPE_WORKFLOW)
	if err != nil {
		return nil, fmt.Errorf("listing workers: %w", err)
	}
	byProcess := map[string]Worker{}
	for _, poller := range queue.GetPollers() {
		process, devices := job.ParseWorkerIdentity(poller.GetIdentity())
		if last := poller.GetLastAccessTime().AsTime(); time.Since(last) < pollInterval {
			byProcess[process] = Worker{Process: process, Devices: devices, LastPoll: last}
		}
	}
	workers := []Worker{}
	for _, process := range slices.Sorted(maps.Keys(byProcess)) {
		workers = append(workers, byProcess[process])
	}
	return workers, nil
}
