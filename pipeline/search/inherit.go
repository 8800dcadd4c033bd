package search

import (
	"context"
	"errors"
	"io/fs"

	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// transfer moves or copies a file.
type transfer func(ctx context.Context, from, to string) error

// inherit gives a mixed plan the blocks that it shares with another, as if an earlier run had made them.
// They are checked when they are reused, and one that is missing here is made again.
func inherit(ctx context.Context, folder work.Folder, revised, other *plan.Plan, transfer transfer) error {
	if !revised.Search.IsMixed {
		return nil
	}
	ours, theirs := folder.Units(revised.Key()), folder.Units(other.Key())
	if err := folder.Store.MakeDir(ctx, ours.Path); err != nil {
		return err
	}
	inheritUnit := func(index, theirIndex int) error {
		if _, found, err := ours.Recorded(ctx, index); found || err != nil {
			return err
		}
		unit, found, err := theirs.Recorded(ctx, theirIndex)
		if !found {
			return err
		}
		for _, extension := range []string{work.ShardExtension, work.TableExtension, work.FiguresExtension} {
			from, to := theirs.File(theirIndex, unit.Attempt, extension), ours.File(index, unit.Attempt, extension)
			if err := transfer(ctx, from, to); err != nil {
				return err
			}
		}
		return ours.Record(ctx, index, unit)
	}
	for index, theirIndex := range revised.SharedBlocks(other) {
		if err := inheritUnit(index, theirIndex); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func copier(store storage.Store) transfer {
	return func(ctx context.Context, from, to string) error {
		entry, err := store.Stat(ctx, from)
		if err != nil {
			return err
		}
		original, err := store.Open(ctx, from)
		if err != nil {
			return err
		}
		defer original.Close()
		return storage.Write(ctx, storage.Atomic{Store: store}, to, original, entry.Size)
	}
}
