package storage

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// IsMountPoint reports whether another filesystem is mounted at a path. It is false for links and URLs.
func IsMountPoint(path string) bool {
	var self, parent unix.Statx_t
	if IsURL(path) || unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, 0, &self) != nil {
		return false
	}
	if self.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return true
	}
	// Older kernels and btrfs subvolumes show only as another device. In an overlay, so may any file.
	if self.Mode&unix.S_IFMT != unix.S_IFDIR || unix.Statx(unix.AT_FDCWD, filepath.Dir(path), 0, 0, &parent) != nil {
		return false
	}
	return self.Dev_major != parent.Dev_major || self.Dev_minor != parent.Dev_minor
}

// Change identifies the last change to a local file, in a way that no program can set back.
type Change struct {
	Inode uint64
	Time  time.Time
}

// LastChange returns a file's inode and ctime. It follows links.
func LastChange(path string) (Change, error) {
	var status unix.Stat_t
	if err := unix.Stat(path, &status); err != nil {
		return Change{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	return Change{Inode: status.Ino, Time: time.Unix(status.Ctim.Unix())}, nil
}

// NoWiderThan returns a store whose new local files give the group and others no right that mode denies them.
// A mode of 0, as files in a bucket have, restricts nothing.
func NoWiderThan(store Store, mode fs.FileMode) Store {
	if mode == 0 {
		return store
	}
	return restricted{store, mode.Perm() | 0o600}
}

type restricted struct {
	Store
	mode fs.FileMode
}

// Create narrows the file's mode before anything is written to it.
func (r restricted) Create(ctx context.Context, path string, size int64) (File, error) {
	file, err := r.Store.Create(ctx, path, size)
	if err != nil || IsURL(path) {
		return file, err
	}
	if info, err := os.Stat(path); err == nil && info.Mode().Perm()&^r.mode != 0 {
		_ = os.Chmod(path, info.Mode().Perm()&r.mode) // FAT, SMB and FUSE mounts may have no modes of their own
	}
	return file, nil
}
