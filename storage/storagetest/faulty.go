package storagetest

import (
	"context"
	"io"

	"github.com/requant-project/requant/storage"
)

// Faulty passes every operation on a Store, and on its files, through Do.
type Faulty struct {
	Store storage.Store
	// Do may call the operation or not, and may return another error than its own.
	Do func(name, path string, operation func() error) error
}

func through[T any](f Faulty, name, path string, operation func() (T, error)) (result T, err error) {
	succeeded := false
	err = f.Do(name, path, func() error {
		result, err = operation()
		succeeded = err == nil
		return err
	})
	if closer, isCloser := any(result).(io.Closer); isCloser && succeeded && err != nil {
		closer.Close()
	}
	return result, err
}

// Open implements storage.Store.
func (f Faulty) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return through(f, "open", path, func() (io.ReadCloser, error) { return f.Store.Open(ctx, path) })
}

// ReadAt implements storage.Remote.
func (f Faulty) ReadAt(ctx context.Context, path, stamp string, dst []byte, offset int64) error {
	return f.Do("read", path, func() error { return f.Store.(storage.Remote).ReadAt(ctx, path, stamp, dst, offset) })
}

// Stat implements storage.Store.
func (f Faulty) Stat(ctx context.Context, path string) (storage.Entry, error) {
	return through(f, "stat", path, func() (storage.Entry, error) { return f.Store.Stat(ctx, path) })
}

// List implements storage.Store.
func (f Faulty) List(ctx context.Context, dir string) ([]storage.Entry, error) {
	return through(f, "list", dir, func() ([]storage.Entry, error) { return f.Store.List(ctx, dir) })
}

// Room implements storage.Store.
func (f Faulty) Room(ctx context.Context, dir string) (int64, error) {
	return through(f, "room", dir, func() (int64, error) { return f.Store.Room(ctx, dir) })
}

// MakeDir implements storage.Store.
func (f Faulty) MakeDir(ctx context.Context, dir string) error {
	return f.Do("mkdir", dir, func() error { return f.Store.MakeDir(ctx, dir) })
}

// Move implements storage.Store.
func (f Faulty) Move(ctx context.Context, from, to string) error {
	return f.Do("move", from, func() error { return f.Store.Move(ctx, from, to) })
}

// Remove implements storage.Store.
func (f Faulty) Remove(ctx context.Context, path string) error {
	return f.Do("remove", path, func() error { return f.Store.Remove(ctx, path) })
}

// RemoveAll implements storage.Store.
func (f Faulty) RemoveAll(ctx context.Context, path string) error {
	return f.Do("remove", path, func() error { return f.Store.RemoveAll(ctx, path) })
}

// Create implements storage.Store.
func (f Faulty) Create(ctx context.Context, path string, size int64) (storage.File, error) {
	file, err := through(f, "create", path, func() (storage.File, error) { return f.Store.Create(ctx, path, size) })
	return faultyFile{file, f, path}, err
}

type faultyFile struct {
	storage.File
	faulty Faulty
	path   string
}

func (f faultyFile) WriteAt(data []byte, offset int64) (int, error) {
	return through(f.faulty, "write", f.path, func() (int, error) { return f.File.WriteAt(data, offset) })
}

func (f faultyFile) Finish() error { return f.faulty.Do("finish", f.path, f.File.Finish) }

func (f faultyFile) Sync() error { return f.faulty.Do("sync", f.path, f.File.Sync) }
