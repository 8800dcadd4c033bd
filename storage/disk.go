package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Disk is the Store of local and mounted filesystems.
type Disk struct{}

// Open implements Store.
func (Disk) Open(_ context.Context, path string) (io.ReadCloser, error) { return os.Open(path) }

// Create implements Store.
func (Disk) Create(_ context.Context, path string, size int64) (File, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, err
	}
	created := &diskFile{file: file}
	// Reserving a large file finds a full disk now, and spares each write an allocation.
	// Filesystems that cannot reserve work all the same.
	if size >= writeBehindSize {
		err := unix.Fallocate(int(file.Fd()), 0, 0, size)
		if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, unix.EFBIG) {
			created.Close()
			return nil, &fs.PathError{Op: "reserve", Path: path, Err: err}
		}
	}
	return created, nil
}

// Stat implements Store.
func (Disk) Stat(_ context.Context, path string) (Entry, error) {
	info, err := os.Stat(path)
	if err != nil {
		return Entry{}, err
	}
	return diskEntry(info), nil
}

func diskEntry(info fs.FileInfo) Entry {
	return Entry{
		Name: info.Name(), Size: info.Size(), IsDir: info.IsDir(), Mode: info.Mode(),
		Modified: info.ModTime(), Stamp: fmt.Sprintf("%x-%x", info.Size(), info.ModTime().UnixNano()),
	}
}

// List implements Store.
func (Disk) List(_ context.Context, dir string) ([]Entry, error) {
	found, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var entries []Entry
	for _, entry := range found {
		if info, err := entry.Info(); err == nil {
			entries = append(entries, diskEntry(info))
		}
	}
	return entries, err
}

// MakeDir implements Store.
func (Disk) MakeDir(_ context.Context, dir string) error { return os.MkdirAll(dir, 0o777) }

// Move implements Store. A folder moves in one step, onto nothing or an empty one.
func (Disk) Move(_ context.Context, from, to string) error {
	// os.Rename refuses to replace an empty folder.
	if err := unix.Rename(from, to); err != nil {
		return &os.LinkError{Op: "rename", Old: from, New: to, Err: err}
	}
	return SyncDir(filepath.Dir(to))
}

// Remove implements Store.
func (Disk) Remove(_ context.Context, path string) error {
	err := os.Remove(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrExist) { // the second is a folder that is not empty
		return nil
	}
	return err
}

// RemoveAll implements Store.
func (d Disk) RemoveAll(ctx context.Context, path string) error {
	if IsMountPoint(path) {
		return nil
	}
	if info, err := os.Lstat(path); err == nil && info.IsDir() {
		entries, err := os.ReadDir(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		for _, entry := range entries {
			if err := d.RemoveAll(ctx, filepath.Join(path, entry.Name())); err != nil {
				return err
			}
		}
	}
	return d.Remove(ctx, path)
}

// Room implements Store.
func (Disk) Room(_ context.Context, dir string) (int64, error) {
	var usage unix.Statfs_t
	if err := unix.Statfs(dir, &usage); err != nil {
		return 0, &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	if usage.Blocks == 0 {
		return Unlimited, nil // FUSE filesystems often report no size at all
	}
	return int64(usage.Bavail) * usage.Frsize, nil
}

// Unlimited is the Room of a store that has no known limit.
const Unlimited = 1 << 62

// SyncDir makes the names in a local folder durable.
func SyncDir(dir string) error {
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := folder.Sync(); !errors.Is(err, unix.EINVAL) { // SMB cannot sync a folder
		return err
	}
	return nil
}

// writeBehindSize is the smallest write that is worth sending to the disk at once.
const writeBehindSize = 128 << 10

type diskFile struct {
	file   *os.File
	synced bool
}

// WriteAt starts writeback without waiting for it, so that Sync has little left to do.
func (f *diskFile) WriteAt(data []byte, offset int64) (int, error) {
	n, err := f.file.WriteAt(data, offset)
	if n >= writeBehindSize {
		// This is only a hint. Sync reports any error.
		_ = unix.SyncFileRange(int(f.file.Fd()), offset, int64(n), unix.SYNC_FILE_RANGE_WRITE)
	}
	return n, err
}

func (*diskFile) Finish() error { return nil }

func (f *diskFile) Sync() error {
	err := f.file.Sync()
	f.synced = err == nil
	return err
}

func (f *diskFile) Close() error {
	if !f.synced {
		os.Remove(f.file.Name())
	}
	return f.file.Close()
}
