// Package storage puts the places that hold files behind one small interface.
package storage

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"strings"
	"time"
)

// Reader finds files by path. A missing file gives an error that wraps fs.ErrNotExist.
type Reader interface {
	// Open reads a file from its start.
	Open(ctx context.Context, path string) (io.ReadCloser, error)
	Stat(ctx context.Context, path string) (Entry, error)
	// List returns what a folder holds directly, and nothing for a missing folder.
	List(ctx context.Context, dir string) ([]Entry, error)
}

// Store holds files by path.
type Store interface {
	Reader
	// Create starts a new file of a known size in a folder that exists.
	Create(ctx context.Context, path string, size int64) (File, error)
	// MakeDir makes sure that a folder and its parents exist.
	MakeDir(ctx context.Context, dir string) error
	// Move renames a file, replacing any at to, or a folder. On success the new name is durable.
	Move(ctx context.Context, from, to string) error
	// Remove deletes a file, a link or an empty folder. A missing path, or a folder that holds something, is no error.
	Remove(ctx context.Context, path string) error
	// RemoveAll deletes a file or a folder, without following links or entering mounts. A missing one is no error.
	RemoveAll(ctx context.Context, path string) error
	// Room returns the free space of a folder, in bytes.
	Room(ctx context.Context, dir string) (int64, error)
}

// Entry describes a file or folder.
type Entry struct {
	Name  string
	Size  int64
	IsDir bool
	// Mode is 0 in a store that has no modes. List gives that of a link itself.
	Mode fs.FileMode
	// Modified is set by Stat, in a store that keeps it.
	Modified time.Time
	// Stamp changes whenever a file's content may have, as an ETag does.
	Stamp string
}

// File is a file being written. Each byte is written once, roughly in order, from any goroutine.
type File interface {
	io.WriterAt
	// Finish makes the file readable at its path.
	Finish() error
	// Sync returns once a finished file would survive a power cut.
	Sync() error
	// Close frees the file's resources, and deletes it unless Sync has succeeded.
	Close() error
}

// Join adds names to a path or URL.
func Join(dir string, names ...string) string {
	return strings.Join(append([]string{strings.TrimSuffix(dir, "/")}, names...), "/")
}

// UniqueName returns a short name that no other attempt or process will pick.
func UniqueName() string { return strings.ToLower(rand.Text()[:12]) }

// ReadFile returns all of a small file.
func ReadFile(ctx context.Context, store Reader, path string) ([]byte, error) {
	file, err := store.Open(ctx, path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

// SHA256 returns the digest of a file, in hexadecimal.
func SHA256(ctx context.Context, store Reader, path string) (string, error) {
	file, err := store.Open(ctx, path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	digest := sha256.New()
	_, err = io.Copy(digest, file)
	return hex.EncodeToString(digest.Sum(nil)), err
}

// Write durably creates a file of size bytes from content.
func Write(ctx context.Context, store Store, path string, content io.Reader, size int64) error {
	file, err := store.Create(ctx, path, size)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := io.CopyN(io.NewOffsetWriter(file, 0), content, size); err != nil {
		return err
	}
	if err := file.Finish(); err != nil {
		return err
	}
	return file.Sync()
}

// WriteFile durably creates or replaces a small file. Readers see the old content or the new.
func WriteFile(ctx context.Context, store Store, path string, data []byte) error {
	file, err := Replace(ctx, store, path, int64(len(data)))
	if err != nil {
		return err
	}
	return file.CommitFrom(bytes.NewReader(data))
}

// Replacement is a file that takes its name, from any file that has it, once it is whole.
type Replacement struct {
	File
	rename func() error
}

// Replace starts a Replacement. The caller commits it or closes it.
func Replace(ctx context.Context, store Store, path string, size int64) (Replacement, error) {
	if IsURL(path) { // an object is replaced in one step anyway
		file, err := store.Create(ctx, path, size)
		return Replacement{file, func() error { return nil }}, err
	}
	temporary := path + "." + UniqueName() + TemporarySuffix
	file, err := store.Create(ctx, temporary, size)
	return Replacement{file, func() error {
		if err := store.Move(ctx, temporary, path); err != nil {
			return errors.Join(err, store.RemoveAll(ctx, temporary))
		}
		return nil
	}}, err
}

// Commit makes the file durable under its name, and closes it.
func (r Replacement) Commit() error {
	err := r.Finish()
	if err == nil {
		err = r.Sync()
	}
	r.Close()
	if err != nil {
		return err
	}
	return r.rename()
}

// CommitFrom writes all of the file's content, and commits it.
func (r Replacement) CommitFrom(content io.Reader) error {
	if _, err := io.Copy(io.NewOffsetWriter(r, 0), content); err != nil {
		r.Close()
		return err
	}
	return r.Commit()
}

// TemporarySuffix ends the name of the file that an interrupted Replacement may leave behind.
const TemporarySuffix = ".requant-tmp"
