// Package stream spreads the elements of many weights over all cores, in pieces small
// enough that memory follows the piece and not the model.
package stream

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/storage/paging"
)

const (
	// TileSize is the number of floats handled at a time: two tiles fit the L1 cache.
	TileSize = codec.RunAlignment
	// ChunkSize is the number of elements in one task, and so in one read and one write.
	ChunkSize = 256 * TileSize
)

// Progress is told how much of some work is done. It may be called from any goroutine.
type Progress func(done, total int64)

// Part maps a step's progress onto the index-th of count equal parts of the whole.
func (p Progress) Part(index, count int) Progress {
	return func(done, total int64) { p(int64(index)*total+done, int64(count)*total) }
}

// Chunk is a run of one weight's elements.
type Chunk struct {
	First, Count int
	// Index is the chunk's place among those of its weight.
	Index int
}

// Tiles yields the first element and the length of each tile.
func (c Chunk) Tiles() iter.Seq2[int, int] {
	return func(yield func(first, count int) bool) {
		for first, end := c.First, c.First+c.Count; first < end; first += TileSize {
			if !yield(first, min(TileSize, end-first)) {
				return
			}
		}
	}
}

// Bands recuts a weight of a number of elements into bands of a size, and yields those that start in the chunk.
func (c Chunk) Bands(size, elements int) iter.Seq[Chunk] {
	return func(yield func(Chunk) bool) {
		for index := (c.First + size - 1) / size; index*size < c.First+c.Count; index++ {
			if !yield(Chunk{First: index * size, Count: min(size, elements-index*size), Index: index}) {
				return
			}
		}
	}
}

// Chunks is the number of chunks in a weight. An empty weight has one.
func Chunks(elements int) int { return max(1, (elements+ChunkSize-1)/ChunkSize) }

// Scratch is one goroutine's working memory.
type Scratch struct {
	// Tiles holds TileSize floats each.
	Tiles [3][]float32
	// Bytes holds a chunk in any format.
	Bytes []byte
}

var scratches = sync.Pool{New: func() any {
	scratch := &Scratch{Bytes: make([]byte, 4*ChunkSize)}
	for i := range scratch.Tiles {
		scratch.Tiles[i] = make([]float32, TileSize)
	}
	return scratch
}}

// Handler does the work on one weight.
type Handler interface {
	// Chunk is called once for each chunk, from many goroutines at once.
	Chunk(chunk Chunk, scratch *Scratch) error
	// Finish is called after the last chunk.
	Finish() error
}

// Run handles weights of the given element counts. It opens each handler just before its
// first chunk and forgets it after Finish, so only a few exist at a time.
func Run(ctx context.Context, elements []int, open func(weight int) (Handler, error), progress Progress) error {
	type weight struct {
		handler func() (Handler, error)
		left    atomic.Int64
	}
	type task struct {
		*weight
		Chunk
	}
	var tasks []task
	var total int64
	for i, count := range elements {
		w := &weight{handler: sync.OnceValues(func() (Handler, error) { return open(i) })}
		w.left.Store(int64(Chunks(count)))
		for index := range Chunks(count) {
			first := index * ChunkSize
			tasks = append(tasks, task{w, Chunk{First: first, Count: min(ChunkSize, count-first), Index: index}})
		}
		total += int64(count)
	}
	var done atomic.Int64
	return Each(ctx, len(tasks), func(i int, scratch *Scratch) error {
		task := tasks[i]
		handler, err := task.handler()
		if err != nil {
			return err
		}
		if err := handler.Chunk(task.Chunk, scratch); err != nil {
			return err
		}
		progress(done.Add(int64(task.Count)), total)
		if task.left.Add(-1) > 0 {
			return nil
		}
		task.handler = nil
		return handler.Finish()
	})
}

// Each calls task for 0 to count-1, roughly in order, on all cores, and stops at the first error.
func Each(ctx context.Context, count int, task func(i int, scratch *Scratch) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range min(count, runtime.GOMAXPROCS(0)) {
		group.Go(func() error {
			scratch := scratches.Get().(*Scratch)
			defer scratches.Put(scratch)
			return Guard(func() error {
				for i := int(next.Add(1) - 1); i < count; i = int(next.Add(1) - 1) {
					if err := ctx.Err(); err != nil {
						return err
					}
					if err := task(i, scratch); err != nil {
						return err
					}
				}
				return nil
			})
		})
	}
	return group.Wait()
}

// Guard runs work that reads mapped files. If one shrinks or its disk fails meanwhile,
// the read is a memory fault, which Guard returns as an error instead of crashing the worker.
func Guard(work func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case paging.FetchError:
			err = cause.Cause
		case interface{ Addr() uintptr }:
			err = ErrFault
		default:
			err = fmt.Errorf("internal error: %v\n%s", cause, debug.Stack())
		}
	}()
	return work()
}

// ErrFault is a failed read of a mapped file.
var ErrFault = errors.New("a checkpoint file was cut short or became unreadable while it was being read")
