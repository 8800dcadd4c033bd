package activities

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/work"
)

// withJob lends work a draft's plan and open source.
func withJob[T any](ctx context.Context, h *Host, draft job.Draft, use func(*work.Job) (T, error)) (result T, err error) {
	if err := draft.Check(); err != nil {
		return result, err
	}
	destination, err := h.destination(draft.Request.Output)
	if err != nil {
		return result, blameWorker(err)
	}
	j, release, err := h.jobs.open(draft.Owner.Run+" "+draft.Plan+" "+destination.Path, func() (*work.Job, error) {
		p, err := destination.Work.ReadPlan(ctx, draft.Plan)
		if err != nil {
			return nil, blameWorker(err)
		}
		if err := h.sources().Allow(p.Source.Path); err != nil {
			return nil, blameWorker(err)
		}
		return destination.Work.Open(ctx, p)
	})
	if err != nil {
		return result, err
	}
	defer release()
	if result, err = use(j); err != nil && ctx.Err() == nil {
		// A source that changes under a job shows up as any kind of error.
		if changed := j.CheckSource(ctx); job.IsRefusal(changed) {
			err = changed
		}
	}
	return result, err
}

// blameWorker is for a job that another worker has planned and this one cannot open. That is
// no fault of the input: the step is tried again, and if the job fails its finished units are kept.
func blameWorker(err error) error {
	if !job.IsRefusal(err) {
		return err
	}
	hostname, _ := os.Hostname()
	return fmt.Errorf("on %s: %s", hostname, err.Error())
}

// idleTime keeps a job open between its activities, since reading every header of a
// large source again for each shard would take quadratic time.
const idleTime = 3 * time.Second

type jobCache struct {
	mutex   sync.Mutex
	entries map[string]*cachedJob
}

type cachedJob struct {
	opening sync.Mutex
	job     *work.Job
	users   int
	idle    *time.Timer
}

func (c *jobCache) open(key string, open func() (*work.Job, error)) (j *work.Job, release func(), err error) {
	entry := c.enter(key)
	release = func() { c.leave(entry) }
	entry.opening.Lock()
	defer entry.opening.Unlock()
	if entry.job == nil {
		if entry.job, err = open(); err != nil {
			release()
		}
	}
	return entry.job, release, err
}

func (c *jobCache) enter(key string) *cachedJob {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.entries == nil {
		c.entries = map[string]*cachedJob{}
	}
	entry := c.entries[key]
	if entry == nil {
		entry = &cachedJob{}
		entry.idle = time.AfterFunc(idleTime, func() {
			c.mutex.Lock()
			defer c.mutex.Unlock()
			c.closeIfIdle(key)
		})
		c.entries[key] = entry
	}
	entry.users++
	return entry
}

func (c *jobCache) leave(entry *cachedJob) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	entry.users--
	entry.idle.Reset(idleTime)
}

func (c *jobCache) closeIdle() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for key := range c.entries {
		c.closeIfIdle(key)
	}
}

func (c *jobCache) closeIfIdle(key string) {
	if entry := c.entries[key]; entry != nil && entry.users == 0 {
		delete(c.entries, key)
		if entry.job != nil {
			entry.job.Close()
		}
	}
}
