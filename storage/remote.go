package storage

import (
	"context"
	"errors"
	"io"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/requant-project/requant/job"
)

// Remote reads the files under the URLs of one scheme.
type Remote interface {
	Reader
	// ReadAt fills dst from an offset of a file, provided that the file still has the stamp.
	ReadAt(ctx context.Context, path, stamp string, dst []byte, offset int64) error
}

// Swapper is a Store without locks, in which writers exclude each other by compare-and-swap.
type Swapper interface {
	// Swap writes a small file only if it still has the stamp or, for an empty stamp, does
	// not exist. Otherwise it returns ErrChanged.
	Swap(ctx context.Context, path, stamp string, data []byte) error
}

// ErrChanged reports that a file no longer has the expected stamp.
var ErrChanged = errors.New("it was changed or replaced meanwhile")

var remotes sync.Map // of scheme to func() (Remote, error)

// Register serves a URL scheme by a Remote, which is opened when it is first needed, and again
// for as long as opening fails. If it is also a Store, its URLs can be written.
func Register(scheme string, open func() (Remote, error)) {
	var mutex sync.Mutex
	var opened Remote
	remotes.Store(scheme, func() (Remote, error) {
		mutex.Lock()
		defer mutex.Unlock()
		if opened != nil {
			return opened, nil
		}
		remote, err := open()
		if err == nil {
			opened = remote
		}
		return opened, err
	})
}

var urlStart = regexp.MustCompile(`^([a-z][a-z0-9]*)://`)

// IsURL reports whether a path names something other than a local file.
func IsURL(path string) bool { return urlStart.MatchString(path) }

// remoteOf returns the Remote that serves a URL.
func remoteOf(url string) (Remote, error) {
	scheme, _, _ := strings.Cut(url, "://")
	open, found := remotes.Load(scheme)
	if !found {
		return nil, job.Refuse("%s:// is not a kind of storage that requant knows: "+
			"use a folder, s3://BUCKET/PREFIX, or ORG/NAME for the Hub", scheme)
	}
	return open.(func() (Remote, error))()
}

// Dir is the folder that holds a path or URL. That of a bucket is the bucket.
func Dir(name string) string {
	scheme := urlStart.FindString(name)
	if scheme == "" {
		return filepath.Dir(name)
	}
	if rest := name[len(scheme):]; strings.Contains(rest, "/") {
		return scheme + path.Dir(rest)
	}
	return name
}

// Any is the Store of every path: local ones, and URLs of the registered schemes.
type Any struct{}

// withStore calls use with the store that serves a path. It refuses a store that does not implement T.
func withStore[T, R any](path string, use func(T) (R, error)) (result R, err error) {
	var served any = Disk{}
	if IsURL(path) {
		if served, err = remoteOf(path); err != nil {
			return result, err
		}
	}
	store, implements := served.(T)
	if !implements {
		return result, job.Refuse("%s cannot be written to", path)
	}
	return use(store)
}

// withStoreErr is withStore for an operation that returns only an error.
func withStoreErr[T any](path string, use func(T) error) error {
	_, err := withStore(path, func(s T) (any, error) { return nil, use(s) })
	return err
}

// Open implements Store.
func (Any) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return withStore(path, func(r Reader) (io.ReadCloser, error) { return r.Open(ctx, path) })
}

// Stat implements Store.
func (Any) Stat(ctx context.Context, path string) (Entry, error) {
	return withStore(path, func(r Reader) (Entry, error) { return r.Stat(ctx, path) })
}

// List implements Store.
func (Any) List(ctx context.Context, dir string) ([]Entry, error) {
	return withStore(dir, func(r Reader) ([]Entry, error) { return r.List(ctx, dir) })
}

// Create implements Store.
func (Any) Create(ctx context.Context, path string, size int64) (File, error) {
	return withStore(path, func(s Store) (File, error) { return s.Create(ctx, path, size) })
}

// Room implements Store.
func (Any) Room(ctx context.Context, dir string) (int64, error) {
	return withStore(dir, func(s Store) (int64, error) { return s.Room(ctx, dir) })
}

// MakeDir implements Store.
func (Any) MakeDir(ctx context.Context, dir string) error {
	return withStoreErr(dir, func(s Store) error { return s.MakeDir(ctx, dir) })
}

// Move implements Store.
func (Any) Move(ctx context.Context, from, to string) error {
	return withStoreErr(from, func(s Store) error { return s.Move(ctx, from, to) })
}

// Remove implements Store.
func (Any) Remove(ctx context.Context, path string) error {
	return withStoreErr(path, func(s Store) error { return s.Remove(ctx, path) })
}

// RemoveAll implements Store.
func (Any) RemoveAll(ctx context.Context, path string) error {
	return withStoreErr(path, func(s Store) error { return s.RemoveAll(ctx, path) })
}

// ReadAt implements Remote, for URLs.
func (Any) ReadAt(ctx context.Context, path, stamp string, dst []byte, offset int64) error {
	return withStoreErr(path, func(r Remote) error { return r.ReadAt(ctx, path, stamp, dst, offset) })
}

// Swap implements Swapper, for URLs.
func (Any) Swap(ctx context.Context, path, stamp string, data []byte) error {
	return withStoreErr(path, func(s Swapper) error { return s.Swap(ctx, path, stamp, data) })
}

// CleanupContext is for deleting what a step leaves behind. It outlives ctx, but only for a few
// seconds, so that a silent store cannot hold up a step that was cancelled.
func CleanupContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
}
