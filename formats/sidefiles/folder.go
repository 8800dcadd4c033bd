package sidefiles

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// maxTextBytes is far above the largest tokenizer.json in use.
const maxTextBytes = 256 << 20

// Folder is a model folder on a disk or in a store. It lists each subfolder once, and never enters a linked one.
// After a failed read it answers as if the file were missing, and Err has the cause.
type Folder struct {
	ctx      context.Context
	store    storage.Reader
	dir      string
	listings map[string]map[string]storage.Entry
	// notUTF8 holds the paths that the listings omit because a plan, which is JSON, could not name them.
	notUTF8 []string
	err     error
}

// NewFolder reads nothing yet. A folder that does not exist is an empty one.
func NewFolder(ctx context.Context, store storage.Reader, dir string) *Folder {
	return &Folder{ctx: ctx, store: store, dir: dir, listings: map[string]map[string]storage.Entry{}}
}

// Err returns the first fault of the disk or the store.
func (f *Folder) Err() error { return f.err }

func (f *Folder) fail(err error) {
	if f.err == nil {
		f.err = err
	}
}

// Path turns a slash-separated path inside the folder, or ".", into a full one.
func (f *Folder) Path(relative string) string {
	if relative == "." {
		return f.dir
	}
	return storage.Join(f.dir, relative)
}

// Find returns the entry at a relative path. That of a link describes the link itself.
func (f *Folder) Find(relative string) (storage.Entry, bool) {
	if !fs.ValidPath(relative) {
		return storage.Entry{}, false
	}
	entry, found := f.listing(path.Dir(relative))[path.Base(relative)]
	return entry, found
}

// HasFile reports whether there is a file or a link at a relative path.
func (f *Folder) HasFile(relative string) bool {
	entry, found := f.Find(relative)
	return found && !entry.IsDir
}

// List returns the relative paths of what a subfolder, or ".", holds directly, in order.
func (f *Folder) List(folder string) []string {
	names := slices.Sorted(maps.Keys(f.listing(folder)))
	for i, name := range names {
		names[i] = path.Join(folder, name)
	}
	return names
}

func (f *Folder) listing(folder string) map[string]storage.Entry {
	if listing, known := f.listings[folder]; known {
		return listing
	}
	listing := map[string]storage.Entry{}
	f.listings[folder] = listing
	if folder != "." {
		if entry, _ := f.Find(folder); !entry.IsDir {
			return listing
		}
	}
	entries, err := f.store.List(f.ctx, f.Path(folder))
	// A subfolder that this user may not read is no part of the model, as loaders could not read it either.
	if err != nil && (folder == "." || storage.IsURL(f.dir) || !errors.Is(err, fs.ErrPermission)) {
		f.fail(err)
	}
	for _, entry := range entries {
		if fs.ValidPath(entry.Name) && entry.Name != "." { // a bucket's keys may hold any text
			listing[entry.Name] = entry
		} else if !utf8.ValidString(entry.Name) {
			f.notUTF8 = append(f.notUTF8, path.Join(folder, entry.Name))
		}
	}
	return listing
}

// Config reads a file that holds a JSON object.
func (f *Folder) Config(relative string) (*checkpoint.Config, error) {
	text, err := storage.ReadText(f.ctx, f.store, f.Path(relative), maxTextBytes)
	if err != nil {
		return nil, err
	}
	config, err := checkpoint.ParseConfig(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Path(relative), err)
	}
	return config, nil
}

// text returns nil for a file that is missing or is not readable text.
func (f *Folder) text(relative string) []byte {
	if !f.HasFile(relative) {
		return nil
	}
	text, err := storage.ReadText(f.ctx, f.store, f.Path(relative), maxTextBytes)
	if err != nil && !job.IsRefusal(err) {
		f.fail(err)
	}
	return text
}
