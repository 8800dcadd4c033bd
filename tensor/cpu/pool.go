package cpu

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/edsrzf/mmap-go"
)

const (
	// Blocks below minPooled are left to the garbage collector. Those from minMapped on are
	// mapped outside its heap, where they would double its idea of how much it may waste.
	minPooled = 1 << 12
	minMapped = 1 << 20
	maxBlock  = 1 << 46

	maxIdleBytes  = 1 << 30
	maxIdleBlocks = 256
	idleSlack     = 32 << 20
)

// pool reuses freed blocks, which spares zeroing them and faulting their pages in again.
type pool struct {
	idle                            [][]byte // oldest first
	mapped                          map[*byte]mmap.MMap
	idleBytes, liveBytes, peakBytes int
}

func (p *pool) get(size int) ([]byte, error) {
	if size < 0 || size > maxBlock {
		return nil, fmt.Errorf("cannot allocate %d bytes", size)
	}
	if size < minPooled {
		return alignedBytes(size), nil
	}
	// Sizes are rounded up to four classes per power of two, so that similar requests share blocks.
	block, err := p.block(roundUp(size, 1<<(bits.Len(uint(size))-3)))
	if err != nil {
		return nil, fmt.Errorf("cannot allocate %d bytes: %w", size, err)
	}
	p.liveBytes += cap(block)
	p.peakBytes = max(p.peakBytes, p.liveBytes)
	return block[:size], nil
}

func (p *pool) block(size int) ([]byte, error) {
	for i, block := range slices.Backward(p.idle) {
		if cap(block) == size {
			p.idle = slices.Delete(p.idle, i, i+1)
			p.idleBytes -= size
			return block, nil
		}
	}
	// Idle blocks of other sizes may raise the footprint only so far above the peak in use.
	live := p.liveBytes + size
	p.trim(max(p.peakBytes, live)*3/2 + idleSlack - live)
	if size < minMapped {
		return alignedBytes(size), nil
	}
	block, err := mmap.MapRegion(nil, size, mmap.COPY, mmap.ANON, 0)
	if err != nil {
		return nil, err
	}
	preferHugePages(block)
	if p.mapped == nil {
		p.mapped = map[*byte]mmap.MMap{}
	}
	p.mapped[&block[0]] = block
	return block, nil
}

func (p *pool) put(block []byte) {
	if cap(block) < minPooled || cap(block) >= minMapped && p.mapped[&block[0]] == nil {
		return // never pooled, or already unmapped by close
	}
	p.idle = append(p.idle, block)
	p.liveBytes -= cap(block)
	p.idleBytes += cap(block)
	p.trim(maxIdleBytes)
}

// trim drops the oldest idle blocks until at most limit bytes are idle.
func (p *pool) trim(limit int) {
	for p.idleBytes > limit || len(p.idle) > maxIdleBlocks {
		oldest := p.idle[0]
		p.idle = slices.Delete(p.idle, 0, 1)
		p.idleBytes -= cap(oldest)
		if mapping, ok := p.mapped[&oldest[0]]; ok && mapping.Unmap() == nil {
			delete(p.mapped, &oldest[0]) // on failure, close tries again and reports it
		}
	}
}

func (p *pool) close() error {
	var err error
	for _, mapping := range p.mapped {
		err = errors.Join(err, mapping.Unmap())
	}
	*p = pool{}
	return err
}

// temporary returns n elements for the length of an operation. Pass them to recycle after it.
func temporary[T any](p *pool, n int) (values []T, recycle func()) {
	block, err := p.get(n * sizeOf[T]())
	if err != nil {
		panic(err)
	}
	return reinterpret[T](block), func() { p.put(block) }
}
