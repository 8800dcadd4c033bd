// Package spill keeps hidden states in the work folder, between the steps of a job.
//
// A file holds some bytes and their hash. It is named for what it holds and appears in one step, so attempts may
// share it. Whoever reads one must be able to compute it again, since a crash may leave it missing or damaged.
package spill

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/zeebo/xxh3"

	"github.com/requant-project/requant/storage"
)

const hashBytes, hashSeed = 8, 1

// ErrLost marks a file that is missing, short or damaged. The error of a missing one also wraps fs.ErrNotExist.
var ErrLost = errors.New("the saved activations are gone or damaged")

// Size is that of some files that hold so many bytes in all.
func Size(bytes int64, files int) int64 { return bytes + int64(files)*hashBytes }

// Load fills data with a file's bytes, if they are as they were saved.
func Load(ctx context.Context, store storage.Reader, path string, data []byte) error {
	file, err := store.Open(ctx, path)
	if err != nil {
		return markLost(err)
	}
	defer file.Close()
	if _, err := io.ReadFull(file, data); err != nil {
		return markLost(err)
	}
	var hash uint64
	if err := binary.Read(file, binary.LittleEndian, &hash); err != nil {
		return markLost(err)
	}
	if hash != xxh3.HashSeed(data, hashSeed) {
		return ErrLost
	}
	return nil
}

func markLost(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: %w", ErrLost, err)
	}
	return err
}

// Save creates or replaces a file. It returns as soon as data may be reused. The caller must then
// call commit, which waits for the disk and gives the file its name.
func Save(ctx context.Context, store storage.Store, path string, data []byte) (commit func() error, err error) {
	file, err := storage.Atomic{Store: store}.Create(ctx, path, Size(int64(len(data)), 1))
	if err != nil {
		return nil, err
	}
	out := io.NewOffsetWriter(file, 0)
	if _, err = out.Write(data); err == nil {
		err = binary.Write(out, binary.LittleEndian, xxh3.HashSeed(data, hashSeed))
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return func() error {
		defer file.Close()
		return storage.Commit(file)
	}, nil
}
