package publish

import (
	"context"
	"slices"

	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/storage"
)

// migrate takes over a publication that was recorded as version 1. That version moved all of an old
// output into the work folder, the user's own files included, so those go back first.
func (d *Destination) migrate(ctx context.Context, record *intent) error {
	arrived, err := d.holdsReport(ctx, d.Path, record)
	if err != nil {
		return err
	}
	setAside := []string{storage.Join(d.Work.Path, "replaced")}
	if arrived && !record.InPlace {
		setAside = append(setAside, d.Work.Files(record.Files)) // the two folders were exchanged
	}
	for _, dir := range setAside {
		if err := d.moveBack(ctx, dir, arrived); err != nil {
			return err
		}
	}
	files, err := listFiles(ctx, d.Work.Store, d.Work.Files(record.Files))
	if err != nil {
		return err
	}
	record.Version = intentVersion
	record.Optional = slices.DeleteFunc(files, func(name string) bool { return !sidefiles.IsDocument(name) })
	return d.saveIntent(ctx, record)
}

// moveBack empties dir into the output. If the new checkpoint has begun to arrive, the old one is deleted
// first. A file whose name is taken by then stays in the work folder, under replaced/.
func (d *Destination) moveBack(ctx context.Context, dir string, newHasArrived bool) error {
	store := d.Work.Store
	old, err := takeInventory(ctx, store, dir)
	if err != nil || len(old.List(".")) == 0 {
		return err
	}
	if newHasArrived {
		if err := removeOwn(ctx, store, dir, old.own); err != nil {
			return err
		}
	}
	left, output := sidefiles.NewFolder(ctx, store, dir), sidefiles.NewFolder(ctx, store, d.Path)
	names := left.List(".")
	slices.SortStableFunc(names, byLoadOrder)
	for _, name := range names {
		to := storage.Join(d.Path, name)
		if _, isTaken := output.Find(name); isTaken {
			to = storage.Join(d.Work.Path, "replaced", name)
		}
		if err := output.Err(); err != nil {
			return err
		}
		if to == left.Path(name) {
			continue
		}
		if err := store.MakeDir(ctx, storage.Dir(to)); err != nil {
			return err
		}
		if err := store.Move(ctx, left.Path(name), to); err != nil {
			return err
		}
	}
	if err := left.Err(); err != nil {
		return err
	}
	return store.Remove(ctx, dir)
}
