package paging

import (
	"container/list"
	"io"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// pieceBytes is what one range request fetches.
	pieceBytes = 4 << 20
	// readAhead is the most pieces that are fetched beyond the one that a reader waits for.
	readAhead = 8
	// idlePieces is how many pieces that nobody holds stay in memory, over all files.
	idlePieces = 32
)

// FetchError is what a read of a remote file panics with when it fails, as a read of a
// mapped file would fault. Code that reads tensors recovers from both in the same place.
type FetchError struct{ Cause error }

// window makes a remote file look like a mapped one. It reserves addresses for all of the
// file, and backs with memory only the pieces that are held. The others cannot be read
// at all, so a missing hold is a fault and never a run of zeros.
type window struct {
	source  io.ReaderAt
	content []byte
	pieces  []piece
	closed  bool
	// fetching counts the requests that write into content.
	fetching sync.WaitGroup
	// cancel ends the requests in flight, so that closing does not wait for read-ahead.
	cancel func()
}

type piece struct {
	window *window
	data   []byte
	offset int64
	holds  int
	// isUsed says that a reader has asked for the piece since it was fetched.
	isUsed bool
	// fetch waits for the piece's bytes. It is nil while the piece is absent.
	fetch func() error
	idle  *list.Element
}

// residents guards every window's state.
var residents struct {
	sync.Mutex
	idle list.List // of *piece, the longest idle first
}

// Fetched returns a File whose bytes are read from source as they are needed. Closing it calls cancel.
func Fetched(source io.ReaderAt, size int64, cancel func()) (*File, error) {
	if size == 0 {
		cancel()
		return &File{}, nil
	}
	content, err := unix.Mmap(-1, 0, int(size), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		cancel()
		return nil, err
	}
	w := &window{source: source, content: content, cancel: cancel}
	for offset := int64(0); offset < size; offset += pieceBytes {
		w.pieces = append(w.pieces, piece{window: w, offset: offset, data: content[offset:min(offset+pieceBytes, size)]})
	}
	return register(&File{Bytes: content, Fetcher: source, memory: w}), nil
}

func (w *window) covering(start, length int) []piece {
	return w.pieces[start/pieceBytes : (start+length-1)/pieceBytes+1]
}

// hold makes a range readable until release. A short range may be one step of a sequential read, so it also
// reads ahead by as many pieces as were just read in a row, up to readAhead.
func (w *window) hold(start, length int) {
	wanted := w.covering(start, length)
	for i := range wanted {
		index, ahead := start/pieceBytes+i, len(wanted)-1-i
		if streak := w.use(index); len(wanted) <= readAhead/2 {
			ahead = max(ahead, streak)
		}
		for next := index + 1; next <= min(index+ahead, index+readAhead, len(w.pieces)-1); next++ {
			w.pieces[next].prefetch()
		}
		if err := wanted[i].hold()(); err != nil {
			for held := range wanted[:i+1] {
				wanted[held].release()
			}
			panic(FetchError{err})
		}
	}
}

// use marks a piece, and counts the marked ones just before it, up to readAhead.
func (w *window) use(index int) (streak int) {
	residents.Lock()
	defer residents.Unlock()
	w.pieces[index].isUsed = true
	for streak < min(index, readAhead) && w.pieces[index-streak-1].isUsed {
		streak++
	}
	return streak
}

func (w *window) release(start, length int) {
	held := w.covering(start, length)
	for i := range held {
		held[i].release()
	}
}

func (p *piece) prefetch() {
	residents.Lock()
	absent := p.fetch == nil
	residents.Unlock()
	if absent {
		fetch := p.hold()
		go func() {
			_ = fetch() // whoever needs the piece will ask again
			p.release()
		}()
	}
}

// hold returns a function that waits for the piece's bytes.
func (p *piece) hold() func() error {
	residents.Lock()
	defer residents.Unlock()
	p.holds++
	if p.idle != nil {
		residents.idle.Remove(p.idle)
		p.idle = nil
	}
	if p.fetch == nil {
		p.window.fetching.Add(1)
		p.fetch = sync.OnceValue(p.fill)
	}
	return p.fetch
}

func (p *piece) fill() error {
	defer p.window.fetching.Done()
	err := unix.Mprotect(p.data, unix.PROT_READ|unix.PROT_WRITE)
	if err == nil {
		_, err = p.window.source.ReadAt(p.data, p.offset)
	}
	if err != nil {
		residents.Lock()
		defer residents.Unlock()
		p.evict()
	}
	return err
}

func (p *piece) release() {
	residents.Lock()
	defer residents.Unlock()
	p.holds--
	if p.holds > 0 || p.fetch == nil || p.window.closed {
		return
	}
	p.idle = residents.idle.PushBack(p)
	if residents.idle.Len() > idlePieces {
		oldest := residents.idle.Remove(residents.idle.Front()).(*piece)
		oldest.idle = nil
		oldest.evict()
	}
}

func (p *piece) evict() {
	// The protection goes first, so that no reader sees the zeros.
	if unix.Mprotect(p.data, unix.PROT_NONE) == nil {
		dropPages(p.data)
	}
	p.fetch, p.isUsed = nil, false
}

func (w *window) close() error {
	w.cancel()
	residents.Lock()
	w.closed = true
	for i := range w.pieces {
		if p := &w.pieces[i]; p.idle != nil {
			residents.idle.Remove(p.idle)
		}
	}
	residents.Unlock()
	w.fetching.Wait()
	return unix.Munmap(w.content)
}
