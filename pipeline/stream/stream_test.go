package stream

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/edsrzf/mmap-go"
)

// counter checks that a weight's elements come once each, and before Finish.
type counter struct {
	t        *testing.T
	elements int
	sum      atomic.Int64
	open     *atomic.Int64
}

func (c *counter) Chunk(chunk Chunk, _ *Scratch) error {
	for first, count := range chunk.Tiles() {
		c.sum.Add(int64((first+count)*(first+count) - first*first))
	}
	return nil
}

func (c *counter) Finish() error {
	if got := c.sum.Load(); got != int64(c.elements*c.elements) {
		c.t.Errorf("the tiles do not cover %d elements exactly", c.elements)
	}
	c.open.Add(-1)
	return nil
}

func TestRunCoversEveryWeightWithFewOpen(t *testing.T) {
	var elements []int
	for range 100 {
		elements = append(elements, 0, 1, TileSize+1, ChunkSize, 3*ChunkSize+5)
	}
	var open, opened, complete atomic.Int64
	err := Run(t.Context(), elements, func(i int) (Handler, error) {
		if opened.Add(1); open.Add(1) > int64(runtime.GOMAXPROCS(0))+1 {
			t.Error("more weights are open than there are workers")
		}
		return &counter{t: t, elements: elements[i], open: &open}, nil
	}, func(done, total int64) {
		if done == total {
			complete.Add(1)
		}
	})
	if err != nil || open.Load() != 0 || opened.Load() != int64(len(elements)) || complete.Load() == 0 {
		t.Errorf("error %v, %d opened, %d unfinished, progress complete %d times", err, opened.Load(), open.Load(),
			complete.Load())
	}
}

func TestBandsCoverAWeightOnce(t *testing.T) {
	const elements = 3*ChunkSize + 77
	for _, size := range []int{1000, ChunkSize, ChunkSize + 1, 5 * ChunkSize} {
		next := 0
		for first := 0; first < elements; first += ChunkSize {
			for band := range (Chunk{First: first, Count: min(ChunkSize, elements-first)}).Bands(size, elements) {
				if band.First != next || band.First != band.Index*size {
					t.Fatalf("size %d: got %+v after %d elements", size, band, next)
				}
				next += band.Count
			}
		}
		if next != elements {
			t.Errorf("size %d: the bands hold %d elements", size, next)
		}
	}
}

func TestEachStopsEarly(t *testing.T) {
	failure := errors.New("failed")
	var calls atomic.Int64
	if err := Each(t.Context(), 1<<40, func(i int, _ *Scratch) error {
		return map[int]error{5: failure}[i]
	}); !errors.Is(err, failure) {
		t.Errorf("got %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := Each(ctx, 9, func(int, *Scratch) error { calls.Add(1); return nil }); !errors.Is(err, context.Canceled) ||
		calls.Load() > 0 {
		t.Errorf("got %v after %d calls", err, calls.Load())
	}
	if err := Each(t.Context(), 1, func(int, *Scratch) error { panic("bug") }); err == nil ||
		!strings.Contains(err.Error(), "internal error: bug") {
		t.Errorf("got %v", err)
	}
}

func TestAFileCutShortIsAnError(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "shard"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if err := file.Truncate(1 << 20); err != nil {
		t.Fatal(err)
	}
	data, err := mmap.Map(file, mmap.RDONLY, 0)
	if err = errors.Join(err, file.Truncate(0)); err != nil {
		t.Fatal(err)
	}
	defer data.Unmap() //nolint:errcheck // the test is over
	if err := Each(t.Context(), 1, func(_ int, scratch *Scratch) error {
		copy(scratch.Bytes, data)
		return nil
	}); !errors.Is(err, ErrFault) {
		t.Errorf("got %v", err)
	}
}
