// Package spill keeps hidden states in the work folder, between two units of a job.
//
// A file is a run of batches, each followed by its hash. Whoever reads one must be able to compute
// it again, since a crash may leave it missing, short or damaged.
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

const hashBytes = 8

// ErrLost marks a file that is missing, short or damaged.
var ErrLost = errors.New("the saved activations are gone or damaged")

// Size is that of a file whose batches hold so many bytes in all.
func Size(bytes int64, batches int) int64 { return bytes + int64(batches)*hashBytes }

// Reader reads a file's batches in order.
type Reader struct {
	file    io.ReadCloser
	batches uint64
}

// Open starts at the first batch.
func Open(ctx context.Context, store storage.Reader, path string) (*Reader, error) {
	file, err := store.Open(ctx, path)
	if err != nil {
		return nil, markLost(err)
	}
	return &Reader{file: file}, nil
}

func markLost(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: %w", ErrLost, err)
	}
	return err
}

// Next fills data with a batch that is as it was written.
func (r *Reader) Next(data []byte) error {
	var hash uint64
	if _, err := io.ReadFull(r.file, data); err != nil {
		return markLost(err)
	}
	if err := binary.Read(r.file, binary.LittleEndian, &hash); err != nil {
		return markLost(err)
	}
	if r.batches++; hash != xxh3.HashSeed(data, r.batches) {
		return ErrLost
	}
	return nil
}

// Close closes the file.
func (r *Reader) Close() error { return r.file.Close() }

// Writer fills a new file with batches.
type Writer struct {
	file    storage.File
	out     io.Writer
	batches uint64
}

// Create starts a file of a Size.
func Create(ctx context.Context, store storage.Store, path string, size int64) (*Writer, error) {
	file, err := store.Create(ctx, path, size)
	if err != nil {
		return nil, err
	}
	return &Writer{file: file, out: io.NewOffsetWriter(file, 0)}, nil
}

// Add appends a batch.
func (w *Writer) Add(data []byte) error {
	if _, err := w.out.Write(data); err != nil {
		return err
	}
	w.batches++
	return binary.Write(w.out, binary.LittleEndian, xxh3.HashSeed(data, w.batches))
}

// Finish makes the file readable and durable, and closes it.
func (w *Writer) Finish() error {
	defer w.Close()
	if err := w.file.Finish(); err != nil {
		return err
	}
	return w.file.Sync()
}

// Close deletes a file that was not finished.
func (w *Writer) Close() error { return w.file.Close() }
