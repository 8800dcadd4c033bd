package convert

import (
	"context"
	"errors"
	"fmt"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// Attempt is one try at writing a unit's shard, under a name that no other try has.
type Attempt struct {
	*safetensors.Writer
	job  *work.Job
	task job.UnitTask
	name string
	kept bool
}

// NewAttempt creates a unit's shard with its header. The caller writes every tensor, then calls Finish.
func NewAttempt(ctx context.Context, j *work.Job, task job.UnitTask) (a *Attempt, err error) {
	a = &Attempt{job: j, task: task, name: storage.UniqueName()}
	a.Writer, err = safetensors.Create(ctx, j.Units.Store, a.Path(work.ShardExtension), j.Tensors(task.Index))
	return a, err
}

// Path names one of the attempt's files.
func (a *Attempt) Path(extension string) string {
	return a.job.Units.File(a.task.Index, a.name, extension)
}

// Close deletes the attempt's files unless Finish has accepted them.
func (a *Attempt) Close() {
	a.File.Close()
	if !a.kept {
		// What this misses, the next run prunes.
		ctx, cancel := storage.CleanupContext(context.Background())
		defer cancel()
		_ = a.job.Store.RemoveAll(ctx, a.job.Units.Shard(a.task.Index, a.name))
	}
}

// Verifier compares a written shard with what it should hold.
type Verifier func(ctx context.Context, written *codec.Model) (*validate.Comparison, error)

// ReadBack is the Verifier that compares every element with the source's.
func ReadBack(weights []*codec.Weight, entries []plan.Entry, progress stream.Progress) Verifier {
	return func(ctx context.Context, written *codec.Model) (*validate.Comparison, error) {
		var pairs []validate.Pair
		for i, weight := range weights {
			stored, found := written.Weight(weight.Name)
			if !found || stored.Format != entries[i].To {
				return nil, fmt.Errorf("%s was not written as %s", weight.Name, entries[i].To)
			}
			pairs = append(pairs, validate.Pair{Source: weight, Candidate: stored})
		}
		return validate.CompareWeights(ctx, pairs, progress)
	}
}

// finishAndCheck finishes a file, and runs check while the file is being synced.
func finishAndCheck(file storage.File, check func() error) error {
	if err := file.Finish(); err != nil {
		return err
	}
	synced := make(chan error, 1)
	go func() { synced <- file.Sync() }()
	err := check()
	return errors.Join(err, <-synced)
}

// Finish reads the shard back through the decoders that read any source. It records a unit that passes,
// and returns the Fault of one that does not.
func (a *Attempt) Finish(ctx context.Context, verify Verifier) (unit job.Unit, err error) {
	err = finishAndCheck(a.File, func() error {
		unit, err = a.readBack(ctx, verify)
		return err
	})
	if err != nil || unit.Fault != "" {
		return unit, err
	}
	if unit.Stamp, err = stamp(ctx, a.job, a.task.Index, unit); err != nil {
		return unit, err
	}
	err = a.job.Units.Record(ctx, a.task.Index, unit)
	a.kept = err == nil
	return unit, err
}

func (a *Attempt) readBack(ctx context.Context, verify Verifier) (job.Unit, error) {
	written, err := a.job.OpenShards(ctx, a.task.Files, a.job.Units.Shard(a.task.Index, a.name))
	if err != nil {
		return job.Unit{}, fmt.Errorf("reading a written shard back: %v", err) //nolint:errorlint // this is no refusal
	}
	defer written.Close()
	comparison, err := verify(ctx, written)
	if err != nil {
		return job.Unit{}, err
	}
	if comparison.Failed > 0 {
		return job.Unit{Fault: comparison.Faults[0]}, nil
	}
	table, err := report.MarshalTable(comparison.Tensors)
	if err != nil {
		return job.Unit{}, err
	}
	if err := storage.WriteFile(ctx, a.job.Store, a.job.Units.Table(a.task.Index, a.name), table); err != nil {
		return job.Unit{}, err
	}
	sum, err := stream.Checksum(ctx, written.Checkpoint.Shards()[0].Bytes())
	return job.Unit{Attempt: a.name, Checksum: sum, Source: a.job.Plan.Fingerprint}, err
}

func stamp(ctx context.Context, j *work.Job, index int, unit job.Unit) (string, error) {
	entry, err := j.Store.Stat(ctx, j.Units.Shard(index, unit.Attempt))
	return entry.Stamp, err
}
