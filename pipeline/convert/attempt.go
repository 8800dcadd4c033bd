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
	job    *work.Job
	task   job.UnitTask
	name   string
	layout *safetensors.Layout
	file   storage.File
	kept   bool
}

// NewAttempt creates a unit's shard with its header. The caller writes every tensor, then calls Finish.
func NewAttempt(ctx context.Context, j *work.Job, task job.UnitTask) (*Attempt, error) {
	layout, err := safetensors.NewLayout(j.Tensors(task.Index))
	if err != nil {
		return nil, err
	}
	a := &Attempt{job: j, task: task, name: storage.UniqueName(), layout: layout}
	if a.file, err = j.Units.Store.Create(ctx, a.Path(work.ShardExtension), layout.Size); err != nil {
		return nil, err
	}
	if _, err := a.file.WriteAt(layout.Header, 0); err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

// Path names one of the attempt's files.
func (a *Attempt) Path(extension string) string {
	return a.job.Units.File(a.task.Index, a.name, extension)
}

// WriteTensor writes bytes of a tensor, from an offset into it.
func (a *Attempt) WriteTensor(name string, offset int, data []byte) error {
	_, err := a.file.WriteAt(data, a.layout.Offsets[name]+int64(offset))
	return err
}

// Close deletes the attempt's files unless Finish has accepted them.
func (a *Attempt) Close() {
	a.file.Close()
	if !a.kept {
		// What this misses, the next run prunes.
		ctx, cancel := storage.CleanupContext(context.Background())
		defer cancel()
		_ = a.job.Store.RemoveAll(ctx, a.job.Units.Shard(a.task.Index, a.name))
	}
}

// Verifier holds a written shard against what it should hold.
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

// Finish reads the shard back through the decoders that read any source, while it is
// being synced. It records a sound unit; of any other it returns the Fault.
func (a *Attempt) Finish(ctx context.Context, verify Verifier) (job.Unit, error) {
	if err := a.file.Finish(); err != nil {
		return job.Unit{}, err
	}
	synced := make(chan error, 1)
	go func() { synced <- a.file.Sync() }()
	unit, err := a.readBack(ctx, verify)
	if err = errors.Join(err, <-synced); err != nil || unit.Fault != "" {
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
		return job.Unit{}, fmt.Errorf("reading a written shard back: %v", err) //nolint:errorlint // a refusal here is not the input's fault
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
	sum, err := stream.Checksum(ctx, written.Checkpoint.Shards()[0])
	return job.Unit{Attempt: a.name, Checksum: sum, Source: a.job.Plan.Fingerprint}, err
}

func stamp(ctx context.Context, j *work.Job, index int, unit job.Unit) (string, error) {
	entry, err := j.Store.Stat(ctx, j.Units.Shard(index, unit.Attempt))
	return entry.Stamp, err
}
