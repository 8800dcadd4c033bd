package activities

import (
	"context"
	"sync"
	"time"

	"github.com/requant-project/requant/pipeline/work"
)

// idleTime keeps a job open between its activities, since reading every header of a
// large source again for each shard would take quadratic time.
const idleTime = 3 * time.Second

type jobCache struct {
	mutex   sync.Mutex
	entries map[string]*cachedJob
}

// cachedJob outlives the activity that opened it, so it reads under a context of its own.
// That context is cancelled when all the activities that are using the job have been.
type cachedJob struct {
	ctx    context.Context
	cancel context.CancelFunc

	opening sync.Mutex
	job     *work.Job
	// users counts the activities that hold the job, and cancelled counts those of them that were cancelled.
	users, cancelled int
	idle             *time.Timer
}

func (c *jobCache) open(
	ctx context.Context, key string, open func(context.Context) (*work.Job, error),
) (j *work.Job, release func(), err error) {
	entry := c.enter(key)
	counted := make(chan struct{})
	stopWatching := context.AfterFunc(ctx, func() {
		c.count(entry, 0, 1)
		close(counted)
	})
	release = func() {
		if stopWatching() {
			c.count(entry, -1, 0)
			return
		}
		<-counted
		c.count(entry, -1, -1)
	}
	entry.opening.Lock()
	defer entry.opening.Unlock()
	if entry.job == nil {
		if entry.job, err = open(entry.ctx); err != nil {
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
	if entry == nil || entry.ctx.Err() != nil { // a cancelled job is closed by its own timer
		entry = &cachedJob{}
		entry.ctx, entry.cancel = context.WithCancel(context.Background())
		entry.idle = time.AfterFunc(idleTime, func() {
			c.mutex.Lock()
			defer c.mutex.Unlock()
			c.closeIfIdle(key, entry)
		})
		c.entries[key] = entry
	}
	entry.users++
	return entry
}

// count adds to a job's counts of users, and ends its reads if only cancelled users are left.
func (c *jobCache) count(entry *cachedJob, users, cancelled int) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	entry.users += users
	entry.cancelled += cancelled
	if entry.users > 0 && entry.cancelled == entry.users {
		entry.cancel()
	}
	entry.idle.Reset(idleTime)
}

func (c *jobCache) closeIdle() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for key, entry := range c.entries {
		c.closeIfIdle(key, entry)
	}
}

func (c *jobCache) closeIfIdle(key string, entry *cachedJob) {
	if entry.users > 0 {
		return
	}
	if c.entries[key] == entry {
		delete(c.entries, key)
	}
	entry.cancel()
	if entry.job != nil {
		entry.job.Close()
		entry.job = nil
	}
}
