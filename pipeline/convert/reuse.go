package convert

import (
	"context"
	"errors"
	"io/fs"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage/paging"
)

// Recheck reports whether a shard that was made under another fingerprint still matches the source.
type Recheck func(unit job.Unit, shard *safetensors.File) (bool, error)

// Reuse returns the unit that an earlier attempt finished, if its shard is still as it was read back and
// was made from the source as it is now. It deletes a shard that is not.
func Reuse(ctx context.Context, j *work.Job, index int, recheck Recheck) (job.Unit, bool, error) {
	unit, found, err := j.Units.Recorded(ctx, index)
	if !found {
		return job.Unit{}, false, err
	}
	usable, err := isUsable(ctx, j, index, unit, recheck)
	if err != nil {
		return job.Unit{}, false, err
	}
	if !usable {
		return job.Unit{}, false, j.Store.Remove(ctx, j.Units.Shard(index, unit.Attempt))
	}
	if unit.Source != j.Plan.Fingerprint {
		unit.Source = j.Plan.Fingerprint
		if err := j.Units.Record(ctx, index, unit); err != nil {
			return job.Unit{}, false, err
		}
	}
	unit.Reused = true
	unit.Stamp, err = stamp(ctx, j, index, unit)
	return unit, err == nil, err
}

func isUsable(ctx context.Context, j *work.Job, index int, unit job.Unit, recheck Recheck) (bool, error) {
	_, err := j.Store.Stat(ctx, j.Units.Table(index, unit.Attempt))
	var shard *safetensors.File
	if err == nil {
		shard, err = safetensors.OpenIn(ctx, j.Store, j.Units.Shard(index, unit.Attempt))
	}
	// A shard that this worker may not read is not damaged, and must not be deleted.
	if errors.Is(err, fs.ErrNotExist) || job.IsRefusal(err) && !errors.Is(err, fs.ErrPermission) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	defer shard.Close()
	sum, err := stream.Checksum(ctx, shard.Bytes())
	switch {
	case err != nil || sum != unit.Checksum:
		return false, err
	case unit.Source == j.Plan.Fingerprint:
		return true, nil
	}
	return recheck(unit, shard)
}

// reencodesEqual is the Recheck of a streamed unit. It encodes the source again, and compares instead of writing.
func reencodesEqual(ctx context.Context, j *work.Job, index int, progress stream.Progress) Recheck {
	return func(_ job.Unit, shard *safetensors.File) (bool, error) {
		err := encodeUnit(ctx, j, index, comparer{shard}, progress)
		if errors.Is(err, errDiffers) {
			return false, nil
		}
		return err == nil, err
	}
}

var errDiffers = errors.New("the shard holds other bytes")

// comparer is a tensorWriter that fails unless a shard holds the bytes already.
type comparer struct{ shard *safetensors.File }

func (c comparer) WriteTensor(name string, offset int, data []byte) error {
	stored, found := c.shard.Tensor(name)
	if !found || offset+len(data) > len(stored.View()) || !paging.Equal(stored.View()[offset:][:len(data)], data) {
		return errDiffers
	}
	return nil
}
