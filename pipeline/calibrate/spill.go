package calibrate

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// A spill file holds the hidden states between two blocks: each batch, and then its hash.
const (
	spillExtension = "activations"
	// spillType is what the models themselves pass between blocks, and has F32's range.
	spillType = tensor.BF16
	hashBytes = 8
)

// errSpillLost marks a spill file that is missing, short or damaged.
var errSpillLost = errors.New("the saved activations are gone or damaged")

func spillSize(config *model.Config, windows, length int) int64 {
	batches := (windows + batchWindows(length) - 1) / batchWindows(length)
	return int64(windows*length)*int64(config.Hidden*spillType.Size()) + int64(batches*hashBytes)
}

type spillReader struct {
	io.ReadCloser
	batches uint64
}

func openSpill(ctx context.Context, store storage.Store, path string) (*spillReader, error) {
	file, err := store.Open(ctx, path)
	return &spillReader{ReadCloser: file}, markLost(err)
}

func markLost(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: %w", errSpillLost, err)
	}
	return err
}

// next fills data with a batch that is as it was written.
func (r *spillReader) next(data []byte) error {
	var hash uint64
	if _, err := io.ReadFull(r, data); err != nil {
		return markLost(err)
	}
	if err := binary.Read(r, binary.LittleEndian, &hash); err != nil {
		return markLost(err)
	}
	if r.batches++; hash != xxh3.HashSeed(data, r.batches) {
		return errSpillLost
	}
	return nil
}

type spillWriter struct {
	storage.File
	out     io.Writer
	batches uint64
}

func createSpill(ctx context.Context, store storage.Store, path string, size int64) (*spillWriter, error) {
	file, err := store.Create(ctx, path, size)
	if err != nil {
		return nil, err
	}
	return &spillWriter{File: file, out: io.NewOffsetWriter(file, 0)}, nil
}

func (w *spillWriter) add(data []byte) error {
	if _, err := w.out.Write(data); err != nil {
		return err
	}
	w.batches++
	return binary.Write(w.out, binary.LittleEndian, xxh3.HashSeed(data, w.batches))
}

func (w *spillWriter) finish() error {
	defer w.Close()
	if err := w.Finish(); err != nil {
		return err
	}
	return w.Sync()
}

// sweepSpills deletes the activations of the units before one. It never touches later ones,
// so an attempt that stalled and wakes takes nothing from the block that is running.
func sweepSpills(ctx context.Context, j *work.Job, before int) error {
	entries, err := j.Store.List(ctx, j.Units.Path)
	for _, entry := range entries {
		number, _, _ := strings.Cut(entry.Name, ".")
		if index, notNumber := strconv.Atoi(number); err == nil && notNumber == nil && index < before && strings.HasSuffix(entry.Name, "."+spillExtension) {
			err = j.Store.RemoveAll(ctx, storage.Join(j.Units.Path, entry.Name))
		}
	}
	return err
}
