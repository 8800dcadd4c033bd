package convert

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// Assemble turns a draft's units into the shards that the plan publishes. A unit that is a shard already stays as it is.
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
		shards[index].File = job.UnitFileName(index, attempt, work.ShardExtension)
		shards[index].Stamp, err = copyTensors(ctx, j.Units.Store, j.Units.Named(shards[index].File), tensors, progress.Part(index, len(planned)))
		if err != nil {
			return nil, err
		}
	}
	return shards, nil
}

// piece is a run of a tensor's bytes, and where it goes in a new file.
type piece struct {
	data   []byte
	offset int64
}

// copyTensors writes a safetensors file, compares it with the tensors, and returns its stamp.
func copyTensors(ctx context.Context, store storage.Store, path string, tensors []*safetensors.Tensor, progress stream.Progress) (string, error) {
	infos := make([]safetensors.Info, len(tensors))
	for i, stored := range tensors {
		infos[i] = stored.Info
	}
	layout, err := safetensors.NewLayout(infos)
	if err != nil {
		return "", err
	}
	pieces := cutIntoPieces(layout, tensors)
	file, err := store.Create(ctx, path, layout.Size)
	if err != nil {
		return "", err
	}
	defer file.Close()
	err = eachPiece(ctx, pieces, progress.Part(0, 2), func(p piece) error {
		_, err := file.WriteAt(p.data, p.offset)
		return err
	})
	if err == nil {
		err = file.Finish()
	}
	if err != nil {
		return "", err
	}
	synced := make(chan error, 1)
	go func() { synced <- file.Sync() }()
	err = compareWithPieces(ctx, path, pieces, progress.Part(1, 2))
	if err = errors.Join(err, <-synced); err != nil {
		cleanup, cancel := storage.CleanupContext(ctx)
		defer cancel()
		return "", errors.Join(err, store.Remove(cleanup, path))
	}
	entry, err := store.Stat(ctx, path)
	return entry.Stamp, err
}

// cutIntoPieces covers a file from its start to its end, which is the order that object stores need.
func cutIntoPieces(layout *safetensors.Layout, tensors []*safetensors.Tensor) []piece {
	const pieceSize = 4 << 20
	pieces := []piece{{layout.Header, 0}}
	for _, stored := range tensors {
		offset := layout.Offsets[stored.Name]
		for data := range slices.Chunk(stored.View(), pieceSize) {
			pieces = append(pieces, piece{data, offset})
			offset += int64(len(data))
		}
	}
	slices.SortFunc(pieces, func(a, b piece) int { return cmp.Compare(a.offset, b.offset) })
	return pieces
}

func eachPiece(ctx context.Context, pieces []piece, progress stream.Progress, use func(piece) error) error {
	return stream.Each(ctx, len(pieces), func(i int, _ *stream.Scratch) error {
		safetensors.Prefetch(pieces[i].data)
		defer safetensors.Release(pieces[i].data)
		progress(int64(i), int64(len(pieces)))
		return use(pieces[i])
	})
}

func compareWithPieces(ctx context.Context, path string, pieces []piece, progress stream.Progress) error {
	file, err := safetensors.OpenContext(ctx, path)
	if err != nil {
		return fmt.Errorf("reading an assembled shard back: %v", err) //nolint:errorlint // a refusal here is not the input's fault
	}
	defer file.Close()
	return eachPiece(ctx, pieces, progress, func(p piece) error {
		if !holdsAt(file.Bytes(), p.offset, p.data) {
			return fmt.Errorf("%s reads back differently from what was written", path)
		}
		return nil
	})
}

// holdsAt reports whether mapped bytes hold data at an offset.
func holdsAt(mapped []byte, offset int64, data []byte) bool {
	if offset+int64(len(data)) > int64(len(mapped)) {
		return false
	}
	stored := mapped[offset:][:len(data)]
	safetensors.Prefetch(stored)
	defer safetensors.Release(stored)
	return bytes.Equal(stored, data)
}
