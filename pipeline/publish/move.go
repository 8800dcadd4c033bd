package publish

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// movesAtOnce is several because each waits for a sync, or for a copy on the server.
const movesAtOnce = 8

// complete is safe to repeat after any of its steps. The report reaches the output first,
// or with all the rest, and so tells how far it has got.
func (d *Destination) complete(ctx context.Context, begun *intent) error {
	arrived, err := d.holdsReport(ctx, d.Path, begun)
	if err != nil {
		return err
	}
	if !arrived {
		if waiting, err := d.holdsReport(ctx, d.Work.Files(begun.Files), begun); !waiting {
			return cmp.Or(err, job.Refuse("files of %s were deleted while they were being published: delete %s and run the job again", d.Path, d.Work.Path))
		}
	}
	switch {
	case begun.InPlace:
		return d.fill(ctx, begun, arrived)
	case arrived:
		return storage.SyncDir(filepath.Dir(d.Path))
	}
	return d.replace(ctx, begun)
}

// replace puts the finished folder in the output's place in one step.
func (d *Destination) replace(ctx context.Context, begun *intent) error {
	store, files := d.Work.Store, d.Work.Files(begun.Files)
	if err := d.gather(ctx, begun, files); err != nil {
		return err
	}
	if err := d.Check(ctx, begun.Request.Overwrite); err != nil {
		return err
	}
	if existing, err := os.Stat(d.Path); err == nil {
		// A folder that the user has made private stays so.
		if err := os.Chmod(files, existing.Mode()); err != nil {
			return err
		}
	}
	err := store.Move(ctx, files, d.Path)
	if !errors.Is(err, fs.ErrExist) || !begun.Request.Overwrite {
		return err
	}
	if unix.Renameat2(unix.AT_FDCWD, files, unix.AT_FDCWD, d.Path, unix.RENAME_EXCHANGE) == nil {
		return storage.SyncDir(filepath.Dir(d.Path))
	}
	// Network filesystems cannot exchange, so there the output is missing for a moment.
	if err := store.Move(ctx, d.Path, storage.Join(d.Work.Path, replacedName)); err != nil {
		return err
	}
	return store.Move(ctx, files, d.Path)
}

// fill moves files into an output folder that stays. Nothing can load it until the last has arrived.
func (d *Destination) fill(ctx context.Context, begun *intent, reportArrived bool) error {
	store, files := d.Work.Store, d.Work.Files(begun.Files)
	if !reportArrived {
		if err := d.vacate(ctx, begun.Request.Overwrite); err != nil {
			return err
		}
		if err := store.Move(ctx, storage.Join(files, report.FileName), storage.Join(d.Path, report.FileName)); err != nil {
			return err
		}
	}
	if err := d.gather(ctx, begun, d.Path); err != nil {
		return err
	}
	entries, err := store.List(ctx, files)
	if err != nil {
		return err
	}
	slices.SortStableFunc(entries, byLoadOrder)
	return d.moveAll(ctx, entries, files, d.Path)
}

// vacate moves an old checkpoint into the work folder, starting with what makes it loadable.
func (d *Destination) vacate(ctx context.Context, overwrite bool) error {
	store, replaced := d.Work.Store, storage.Join(d.Work.Path, replacedName)
	if moved, err := store.List(ctx, replaced); err != nil {
		return err
	} else if len(moved) == 0 {
		if err := d.Check(ctx, overwrite); err != nil {
			return err
		}
	}
	old, err := d.contents(ctx)
	if err != nil || len(old) == 0 {
		return err
	}
	if err := store.MakeDir(ctx, replaced); err != nil {
		return err
	}
	slices.SortStableFunc(old, func(a, b storage.Entry) int { return byLoadOrder(b, a) })
	return d.moveAll(ctx, old, d.Path, replaced)
}

// gather moves the shards into dir under their final names, and clears away unfinished small files.
func (d *Destination) gather(ctx context.Context, begun *intent, dir string) error {
	store, files := d.Work.Store, d.Work.Files(begun.Files)
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(movesAtOnce)
	for index, unit := range begun.Units {
		group.Go(func() error {
			from, to := d.Work.Units(begun.Key).Shard(index, unit.Attempt), storage.Join(dir, checkpoint.ShardName(index, len(begun.Units)))
			err := store.Move(groupCtx, from, to)
			if errors.Is(err, fs.ErrNotExist) { // moved before
				_, err = store.Stat(groupCtx, to)
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	entries, err := store.List(ctx, files)
	for _, entry := range entries {
		if err == nil && strings.HasSuffix(entry.Name, storage.TemporarySuffix) {
			err = store.RemoveAll(ctx, storage.Join(files, entry.Name))
		}
	}
	return err
}

// moveAll takes entries that are sorted byLoadOrder, either way. It moves those of one rank side by side.
func (d *Destination) moveAll(ctx context.Context, entries []storage.Entry, from, to string) error {
	var group errgroup.Group
	group.SetLimit(movesAtOnce)
	for i, entry := range entries {
		if i > 0 && byLoadOrder(entries[i-1], entry) != 0 {
			if err := group.Wait(); err != nil {
				return err
			}
		}
		group.Go(func() error {
			return d.Work.Store.Move(ctx, storage.Join(from, entry.Name), storage.Join(to, entry.Name))
		})
	}
	return group.Wait()
}

// byLoadOrder puts last the files that make a folder loadable.
func byLoadOrder(a, b storage.Entry) int {
	rank := map[string]int{checkpoint.IndexName: 1, checkpoint.ConfigName: 2}
	return cmp.Compare(rank[a.Name], rank[b.Name])
}
