package work

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// The extensions of a unit's files. Only a calibrated block has the last two: its report.CalibratedLayer and its
// fold factors, in JSON.
const (
	ShardExtension   = "safetensors"
	TableExtension   = "parquet"
	FiguresExtension = "calibration"
	FoldsExtension   = "folds"
)

// Units is the folder of one plan's units.
type Units struct {
	Store storage.Store
	Path  string
}

// File is the path of one of an attempt's files.
func (u Units) File(index int, attempt, extension string) string {
	return u.Named(job.UnitFileName(index, attempt, extension))
}

// Named is the path of a file in the folder.
func (u Units) Named(name string) string { return storage.Join(u.Path, name) }

// CheckUntouched refuses shards that have changed since they were read back.
func (u Units) CheckUntouched(ctx context.Context, shards []job.Shard) error {
	for _, shard := range shards {
		entry, err := u.Store.Stat(ctx, u.Named(shard.File))
		if err != nil {
			return err
		}
		if entry.Stamp != shard.Stamp {
			return job.Refuse("%s was changed after it had been read back: run the job again", u.Named(shard.File))
		}
	}
	return nil
}

// Shard is the path of an attempt's weights.
func (u Units) Shard(index int, attempt string) string { return u.File(index, attempt, ShardExtension) }

// Table is the path of an attempt's per-tensor figures.
func (u Units) Table(index int, attempt string) string { return u.File(index, attempt, TableExtension) }

func (u Units) recordPath(index int) string {
	return storage.Join(u.Path, fmt.Sprintf("%05d.json", index))
}

// Record notes a finished unit for later runs.
func (u Units) Record(ctx context.Context, index int, unit job.Unit) error {
	return WriteJSON(ctx, u.Store, u.recordPath(index), unit)
}

// Recorded returns the unit that an earlier attempt finished. A damaged record counts as none.
func (u Units) Recorded(ctx context.Context, index int) (unit job.Unit, found bool, err error) {
	found, err = ReadJSON(ctx, u.Store, u.recordPath(index), &unit)
	return unit, found && job.IsToken(unit.Attempt), err
}

// WriteJSON saves a value in one step.
func WriteJSON(ctx context.Context, store storage.Store, path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return storage.WriteFile(ctx, store, path, data)
}

// ReadJSON loads what WriteJSON saved. It reports false for a file that is missing or damaged.
func ReadJSON(ctx context.Context, store storage.Store, path string, value any) (found bool, err error) {
	data, err := storage.ReadFile(ctx, store, path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil && json.Unmarshal(data, value) == nil, err
}
