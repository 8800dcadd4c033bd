package publish

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// movesAtOnce is several because each waits for a sync, or for a copy on the server.
const movesAtOnce = 8

// complete moves the files into the output, and is safe to repeat after a failure. The report arrives first,
// or with all the rest, so its place shows how far an earlier attempt got.
func (d *Destination) complete(ctx context.Context, record *intent) error {
	arrived, err := d.holdsReport(ctx, d.Path, record)
	if err != nil {
		return err
	}
	if !arrived {
		if waiting, err := d.holdsReport(ctx, d.Work.Files(record.Files), record); !waiting {
			return cmp.Or(err, job.Refuse("files of %s were deleted while they were being published: "+
				"delete %s and run the job again", d.Path, d.Work.Path))
		}
	}
	switch {
	case record.InPlace:
		return d.moveIntoExisting(ctx, record, arrived)
	case arrived:
		return storage.SyncDir(filepath.Dir(d.Path))
	}
	return d.renameIntoPlace(ctx, record)
}

// renameIntoPlace gives the finished folder the output's name in one step, unless that name has been taken since.
func (d *Destination) renameIntoPlace(ctx context.Context, record *intent) error {
	store, files := d.Work.Store, d.Work.Files(record.Files)
	if err := d.moveShards(ctx, record, files); err != nil {
		return err
	}
	_, err := store.Stat(ctx, d.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return store.Move(ctx, files, d.Path)
	}
	if err != nil {
		return err
	}
	record.InPlace = true
	if err := d.saveIntent(ctx, record); err != nil {
		return err
	}
	return d.moveIntoExisting(ctx, record, false)
}

// moveIntoExisting fills a folder or bucket file by file. Nothing can load it until the last has arrived.
func (d *Destination) moveIntoExisting(ctx context.Context, record *intent, reportArrived bool) error {
	store, files := d.Work.Store, d.Work.Files(record.Files)
	if !reportArrived {
		if err := d.removeOldCheckpoint(ctx, record); err != nil {
			return err
		}
		if err := d.moveIn(ctx, files, report.FileName); err != nil {
			return err
		}
	}
	if err := d.moveShards(ctx, record, d.Path); err != nil {
		return err
	}
	arriving, err := listFiles(ctx, store, files)
	if err != nil {
		return err
	}
	output := &inventory{Folder: sidefiles.NewFolder(ctx, store, d.Path)}
	arriving = slices.DeleteFunc(arriving, func(relative string) bool {
		return slices.Contains(record.Optional, relative) && output.isTaken(relative)
	})
	if err := output.Err(); err != nil {
		return err
	}
	slices.SortStableFunc(arriving, byLoadOrder)
	if err := inLoadOrder(arriving, func(relative string) error { return d.moveIn(ctx, files, relative) }); err != nil {
		return err
	}
	return store.RemoveAll(ctx, files)
}

func (d *Destination) moveIn(ctx context.Context, from, relative string) error {
	to := storage.Join(d.Path, relative)
	if err := d.Work.Store.MakeDir(ctx, storage.Dir(to)); err != nil {
		return err
	}
	return d.Work.Store.Move(ctx, storage.Join(from, relative), to)
}

// removeOldCheckpoint deletes the old checkpoint's own files. It records them first, since half a checkpoint
// no longer shows which they are.
func (d *Destination) removeOldCheckpoint(ctx context.Context, record *intent) error {
	store := d.Work.Store
	if err := removeOwn(ctx, store, d.Path, record.Replaces); err != nil {
		return err
	}
	old, err := d.inventory(ctx)
	if err != nil {
		return err
	}
	if len(record.Replaces) == 0 || len(old.own) > 0 {
		if err := old.check(record.Request.Overwrite); err != nil {
			return err
		}
	}
	files := d.Work.Files(record.Files)
	arriving, err := listFiles(ctx, store, files)
	if err != nil {
		return err
	}
	if err := d.refuseShardsIfTaken(old, record.shardNames()); err != nil {
		return err
	}
	for _, relative := range arriving {
		if !slices.Contains(record.Optional, relative) {
			if err := d.refuseIfTaken(ctx, old, files, relative); err != nil {
				return err
			}
		}
	}
	if len(old.own) == 0 {
		return old.Err()
	}
	record.Replaces = old.own
	if err := d.saveIntent(ctx, record); err != nil {
		return err
	}
	return removeOwn(ctx, store, d.Path, record.Replaces)
}

// moveShards moves the shards into dir under their final names.
func (d *Destination) moveShards(ctx context.Context, record *intent, dir string) error {
	store, files, names := d.Work.Store, d.Work.Files(record.Files), record.shardNames()
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(movesAtOnce)
	for index, shard := range record.ShardFiles() {
		group.Go(func() error {
			name := names[index]
			err := store.Move(groupCtx, d.Work.Units(record.Key).Named(shard.File), storage.Join(dir, name))
			// An earlier attempt has moved it, into the output or among the files that are to follow.
			for _, place := range []string{dir, files} {
				if errors.Is(err, fs.ErrNotExist) {
					_, err = store.Stat(groupCtx, storage.Join(place, name))
				}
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
			err = store.Remove(ctx, storage.Join(files, entry.Name))
		}
	}
	return err
}

// listFiles returns the relative paths of all the files under a folder.
func listFiles(ctx context.Context, store storage.Store, dir string) (files []string, err error) {
	folder := sidefiles.NewFolder(ctx, store, dir)
	for pending := folder.List("."); len(pending) > 0; pending = pending[1:] {
		if folder.HasFile(pending[0]) {
			files = append(files, pending[0])
		} else {
			pending = append(pending, folder.List(pending[0])...)
		}
	}
	return files, folder.Err()
}

// inLoadOrder takes paths that are sorted byLoadOrder, either way. It handles those of one rank side by side.
func inLoadOrder(paths []string, handle func(relative string) error) error {
	var group errgroup.Group
	group.SetLimit(movesAtOnce)
	for i, relative := range paths {
		if i > 0 && byLoadOrder(paths[i-1], relative) != 0 {
			if err := group.Wait(); err != nil {
				return err
			}
		}
		group.Go(func() error { return handle(relative) })
	}
	return group.Wait()
}

// byLoadOrder puts last the files that make a folder loadable: the index, and then the config.
func byLoadOrder(a, b string) int {
	rank := func(relative string) int {
		switch {
		case relative == checkpoint.ConfigName, relative == "params.json", relative == "open_clip_config.json":
			return 2
		case strings.HasSuffix(relative, ".index.json"):
			return 1
		}
		return 0
	}
	return cmp.Compare(rank(a), rank(b))
}
