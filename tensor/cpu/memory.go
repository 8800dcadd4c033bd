package cpu

import (
	"fmt"

	"github.com/requant-project/requant/tensor"
)

// buffer is the Backend's tensor.Buffer.
type buffer struct {
	data   []byte
	owned  bool // data came from the pool
	packed tensor.Packed
}

// Alloc implements tensor.Memory. The memory is aligned to a cache line.
func (b *Backend) Alloc(size int) (tensor.Buffer, error) {
	data, err := b.pool.get(size)
	if err != nil {
		return nil, fmt.Errorf("cpu: %w", err)
	}
	return &buffer{data: data, owned: true}, nil
}

// Borrow implements tensor.Memory.
func (b *Backend) Borrow(host []byte) (tensor.Buffer, error) { return &buffer{data: host}, nil }

// BorrowPacked implements tensor.Memory.
func (b *Backend) BorrowPacked(w tensor.Packed) (tensor.Buffer, error) {
	return &buffer{packed: w}, nil
}

// Free implements tensor.Memory. A later use of the buffer is a fault.
func (b *Backend) Free(handle tensor.Buffer) {
	defer b.keepFault("free", trapFaults())
	freed := handle.(*buffer)
	if freed.owned {
		b.pool.put(freed.data)
	}
	*freed = buffer{}
}

// Write implements tensor.Memory.
func (b *Backend) Write(dst tensor.View, src []byte) {
	defer b.keepFault("write", trapFaults())
	b.copyBytes(bytesOf(dst), src)
}

// Read implements tensor.Memory.
func (b *Backend) Read(dst []byte, src tensor.View) error {
	func() {
		defer b.keepFault("read", trapFaults())
		b.copyBytes(dst, bytesOf(src))
	}()
	return b.Sync()
}

// CopyFromPeer implements tensor.Memory.
func (b *Backend) CopyFromPeer(dst, src tensor.View) {
	defer b.keepFault("copy from a peer", trapFaults())
	b.copyBytes(bytesOf(dst), bytesOf(src))
}

// Capacity implements tensor.Memory.
func (b *Backend) Capacity() int64 { return 0 }

func (b *Backend) copyBytes(dst, src []byte) {
	const piece = 8 * taskElements
	size := min(len(dst), len(src))
	if size <= piece {
		copy(dst, src)
		return
	}
	b.team.each(ceilDiv(size, piece), func(_ *scratch, task int) {
		copy(dst[task*piece:], src[task*piece:min(size, (task+1)*piece)])
	})
}

func bytesOf(v tensor.View) []byte { return flat(v).bytes()[:count(v)*v.DType.Size()] }
