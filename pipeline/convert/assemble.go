package convert

import (
	"context"
	"errors"
	"fmt"
	"sort"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/paging"
)

// Assemble has the plan's container turn a draft's units into the shards to publish. It keeps any unit that is one.
func Assemble(ctx context.Context, j *work.Job, draft job.Draft, progress stream.Progress) ([]job.Shard, error) {
	draft.Shards = nil
	units := draft.ShardFiles()
	if len(units) != len(j.Plan.Units) {
		return nil, job.Refuse("the job's state does not have all of the plan's units")
	}
	if err := j.Units.CheckUntouched(ctx, units); err != nil {
		return nil, err
	}
	// A block that was retried may have left hidden states, whose space the plan gives to the shards.
	if err := j.Units.RemoveStates(ctx, func(int) bool { return true }); err != nil {
		return nil, err
	}
	written, err := j.OpenDraft(ctx, draft)
	if err != nil {
		return nil, err
	}
	defer written.Close()

	planned, attempt := j.Plan.Shards(), storage.UniqueName()
	shards := make([]job.Shard, len(planned))
	for index, shard := range planned {
		if shard.Unit >= 0 {
			shards[index] = units[shard.Unit]
			continue
		}
		var tensors []*safetensors.Tensor
		for _, info := range j.TensorsOf(shard.Weights) {
			stored, found := written.Checkpoint.Tensor(info.Name)
			if !found {
				return nil, fmt.Errorf("no unit holds %s", info.Name)
			}
			tensors = append(tensors, stored)
		}
		parts, err := j.Plan.Container().Assemble(j.Source, tensors)
		if err != nil {
			return nil, err
		}
		name := job.UnitFileName(index, attempt, j.Plan.ShardExtension()[1:])
		if err := writeShard(ctx, j, j.Units.Named(name), join(parts), progress.Part(index, len(planned))); err != nil {
			return nil, err
		}
		entry, err := j.Store.Stat(ctx, j.Units.Named(name))
		if err != nil {
			return nil, err
		}
		shards[index] = job.Shard{File: name, Stamp: entry.Stamp}
	}
	return shards, nil
}

// writeShard writes a file, and checks that it reads back with the checksum of what was written.
func writeShard(ctx context.Context, j *work.Job, path string, content joined, progress stream.Progress) error {
	file, err := j.Units.Store.Create(ctx, path, content.size)
	if err != nil {
		return err
	}
	defer file.Close()
	want, err := stream.ChecksumPieces(ctx, content.size, func(offset int64, buffer []byte) ([]byte, error) {
		progress(offset, content.size)
		content.read(buffer, offset)
		_, err := file.WriteAt(buffer, offset)
		return buffer, err
	})
	if err != nil {
		return err
	}
	err = finishAndCheck(file, func() error {
		stored, err := paging.Open(ctx, j.Store, path)
		if err != nil {
			return fmt.Errorf("reading an assembled shard back: %v", err) //nolint:errorlint // this is no refusal
		}
		defer stored.Close()
		if got, err := stream.Checksum(ctx, stored.Bytes); err != nil || got == want {
			return err
		}
		return fmt.Errorf("%s reads back differently from what was written", path)
	})
	if err != nil {
		ctx, cancel := storage.CleanupContext(ctx)
		defer cancel()
		return errors.Join(err, j.Store.Remove(ctx, path))
	}
	return nil
}

// joined is some slices, which may be parts of open files, read as one.
type joined struct {
	parts  [][]byte
	starts []int64
	size   int64
}

func join(parts [][]byte) joined {
	all := joined{parts: parts}
	for _, part := range parts {
		all.starts = append(all.starts, all.size)
		all.size += int64(len(part))
	}
	return all
}

func (j joined) read(dst []byte, offset int64) {
	for i := sort.Search(len(j.starts), func(i int) bool { return j.starts[i] > offset }) - 1; len(dst) > 0; i++ {
		part := j.parts[i][max(offset-j.starts[i], 0):]
		part = part[:min(len(part), len(dst))]
		paging.Prefetch(part)
		dst = dst[copy(dst, part):]
		paging.Release(part)
	}
}
