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

// ReadIfPresent is ReadFile that returns nil for a missing file.
func ReadIfPresent(ctx context.Context, store Reader, path string) ([]byte, error) {
	data, err := ReadFile(ctx, store, path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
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
	return Commit(file)
}

// Commit finishes a file and makes it durable.
func Commit(file File) error {
	if err := file.Finish(); err != nil {
		return err
	}
	return file.Sync()
}

// WriteFile durably creates or replaces a small file. Readers see the old content or the new.
func WriteFile(ctx context.Context, store Store, path string, data []byte) error {
	return Write(ctx, Atomic{store}, path, bytes.NewReader(data), int64(len(data)))
}

// Atomic is a Store whose new files replace any old ones in one step, once they are whole.
type Atomic struct{ Store }

// Create writes a local file under a temporary name, which Sync then changes.
func (a Atomic) Create(ctx context.Context, path string, size int64) (File, error) {
	if IsURL(path) { // an object is replaced in one step anyway
		return a.Store.Create(ctx, path, size)
	}
	temporary := path + "." + UniqueName() + TemporarySuffix
	file, err := a.Store.Create(ctx, temporary, size)
	return renamedOnSync{file, func() error {
		if err := a.Move(ctx, temporary, path); err != nil {
			return errors.Join(err, a.RemoveAll(ctx, temporary))
		}
		return nil
	}}, err
}

type renamedOnSync struct {
	File
	rename func() error
}

func (f renamedOnSync) Sync() error {
	if err := f.File.Sync(); err != nil {
		return err
	}
	return f.rename()
}

// TemporarySuffix ends the name of the file that an interrupted Atomic write may leave behind.
const TemporarySuffix = ".requant-tmp"
