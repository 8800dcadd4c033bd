package publish

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/gofrs/flock"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
)

const (
	claimVersion = 1
	claimName    = "claim.json"
	lockName     = "lock"
)

// Claim says which job is writing an output.
type Claim struct {
	Version int `json:"version"`
	job.Task
	// Server names the Temporal cluster that runs the job. It is empty for a server that
	// lives and dies with one command, which holds the work folder's lock instead.
	Server string `json:"server,omitempty"`
	// Beat counts the heartbeats that replace that lock on a store without locks.
	Beat int `json:"beat,omitempty"`
}

// Liveness reports whether the cluster job that made a claim may still be running.
type Liveness func(context.Context, Claim) (bool, error)

// Claim takes the output for a job, unless a running job has it. Other jobs stay out while
// the returned lock is held and, if the claim names a Server, while the job runs there.
func (d *Destination) Claim(ctx context.Context, claim Claim, alive Liveness) (io.Closer, error) {
	claim.Version = claimVersion
	if storage.IsURL(d.Path) {
		return d.lease(ctx, claim, alive)
	}
	lock, err := d.lock(ctx)
	if err != nil {
		return nil, err
	}
	holder, err := d.holder(ctx)
	if err == nil {
		err = d.refuseIfRunning(ctx, holder, claim, alive)
	}
	if err == nil {
		err = writeJSON(ctx, d.Work.Store, d.claimPath(), claim)
	}
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

func (d *Destination) claimPath() string { return storage.Join(d.Work.Path, claimName) }

// refuseIfRunning fails if another job holds the output and still runs on its cluster.
func (d *Destination) refuseIfRunning(ctx context.Context, holder *Claim, claim Claim, alive Liveness) error {
	if holder == nil || holder.Owner == claim.Owner || holder.Server == "" {
		return nil
	}
	if running, err := alive(ctx, *holder); !running {
		return err
	}
	return job.Refuse("the output %s is claimed by job %s on %s, which converts %s to %s; "+
		"if that job is gone for good, delete %s",
		d.Path, holder.Owner.Workflow, holder.Server, holder.Request.Source, holder.Request.To, d.claimPath())
}

// refuseBusy is for an output that a running command holds.
func (d *Destination) refuseBusy(ctx context.Context) error {
	what := "another job"
	if holder, _ := d.holder(ctx); holder != nil {
		what += ", which is converting " + holder.Request.Source + " to " + holder.Request.To
	}
	return job.Refuse("the output %s is claimed by %s", d.Path, what)
}

// lock waits a moment, since cluster jobs hold the lock only while they write their claim.
func (d *Destination) lock(ctx context.Context) (*flock.Flock, error) {
	const patience, pause = 500 * time.Millisecond, 10 * time.Millisecond
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(pause) {
		if err := d.Work.Store.MakeDir(ctx, d.Work.Path); err != nil {
			return nil, fmt.Errorf("the output %s needs a work folder, which cannot be made: %w", d.Path, err)
		}
		lock := flock.New(storage.Join(d.Work.Path, lockName),
			flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(0o666))
		locked, err := lock.TryLock()
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if locked && isStillLinked(lock) {
			return lock, nil
		}
		lock.Close()
	}
	return nil, d.refuseBusy(ctx)
}

// isStillLinked is false if a finishing job deleted the lock file while we were taking it.
func isStillLinked(lock *flock.Flock) bool {
	held, err := lock.Stat()
	if err != nil {
		return false
	}
	named, err := os.Stat(lock.Path())
	return err == nil && os.SameFile(held, named)
}

func (d *Destination) holder(ctx context.Context) (*Claim, error) {
	return readJSON[Claim](ctx, d.Work.Store, d.claimPath())
}

func (d *Destination) isHeldBy(ctx context.Context, owner job.Owner) (bool, error) {
	holder, err := d.holder(ctx)
	return holder != nil && holder.Owner == owner, err
}

func (d *Destination) checkHeld(ctx context.Context, owner job.Owner) error {
	if held, err := d.isHeldBy(ctx, owner); held || err != nil {
		return err
	}
	return job.Refuse("this worker sees no claim of the job on %s: its work folder was deleted or taken over, "+
		"or is not on storage that all workers share", d.Path)
}

// Begin readies the work folder of a claimed output for a plan, and returns the plan's digest.
func (d *Destination) Begin(ctx context.Context, p *plan.Plan, owner job.Owner) (string, error) {
	return d.Work.Begin(ctx, p, owner, func() error { return d.checkHeld(ctx, owner) })
}

// Release gives up a job's claim, if it has one. Finished units and the report of a
// stopped job stay for the next run, unless discard is set.
func (d *Destination) Release(ctx context.Context, owner job.Owner, discard bool) error {
	if held, err := d.isHeldBy(ctx, owner); !held {
		return err
	}
	store := d.Work.Store
	keep, err := d.isMidway(ctx)
	if err == nil && !keep && !discard {
		keep, err = d.Work.WorthKeeping(ctx)
	}
	if err != nil {
		return err
	}
	if keep {
		return store.Remove(ctx, d.claimPath())
	}
	if err := d.clearWork(ctx); err != nil {
		return err
	}
	// The claim goes last: from then on the folder may be another job's, and not empty.
	if err := store.Remove(ctx, d.claimPath()); err != nil {
		return err
	}
	if !storage.IsURL(d.Path) {
		os.Remove(storage.Join(d.Work.Path, lockName))
		os.Remove(d.Work.Path)
	}
	return nil
}

// readJSON returns nil for a missing file.
func readJSON[T any](ctx context.Context, store storage.Store, path string) (*T, error) {
	data, err := storage.ReadIfPresent(ctx, store, path)
	if data == nil || err != nil {
		return nil, err
	}
	value := new(T)
	if err := json.Unmarshal(data, value); err != nil {
		return nil, job.Refuse("%s is damaged, and can be deleted if no job is running: %w", path, err)
	}
	return value, nil
}

func writeJSON(ctx context.Context, store storage.Store, path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return storage.WriteFile(ctx, store, path, data)
}
