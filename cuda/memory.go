//go:build cuda

package cuda

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/dustin/go-humanize"
	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/driver"
	"github.com/requant-project/requant/tensor"
)

// ErrOutOfMemory is wrapped by the error of any work that does not fit the GPU.
var ErrOutOfMemory = errors.New("out of memory")

// buffer is one allocation from the GPU's pool.
type buffer struct {
	context cu.CUContext
	address cu.DevicePtr
	size    int
	upload  *upload // nil unless borrowed
}

func (b *backend) Alloc(size int) (tensor.Buffer, error) {
	memory, err := b.allocate(size, b.compute)
	if err != nil {
		return nil, err
	}
	return memory, nil
}

func (b *backend) allocate(size int, stream cu.Stream) (*buffer, error) {
	memory := &buffer{context: b.context, size: size}
	try := func() (err error) {
		memory.address, err = b.pool.Alloc(max(size, 1), stream)
		return err
	}
	err := b.inContext(func() error {
		err := try()
		if !errors.Is(err, driver.ErrOutOfMemory) {
			return err
		}
		if err := errors.Join(b.drain(), b.pool.Trim()); err != nil {
			return err
		}
		if err = try(); errors.Is(err, driver.ErrOutOfMemory) {
			return b.outOfMemory()
		}
		return err
	})
	if err != nil {
		return nil, b.failure("allocating "+humanize.IBytes(uint64(size)), err)
	}
	b.live[memory] = struct{}{}
	return memory, nil
}

func (b *backend) outOfMemory() error {
	free, total, err := cu.MemInfo()
	if err != nil {
		return err
	}
	return fmt.Errorf("%w: %s of %s are free, and this job holds %s", ErrOutOfMemory,
		humanize.IBytes(uint64(free)), humanize.IBytes(uint64(total)), humanize.IBytes(uint64(b.heldBytes())))
}

func (b *backend) heldBytes() (held int) {
	for memory := range b.live {
		held += memory.size
	}
	return held
}

// scratch returns a contiguous view of new memory, for the caller to free. A failure
// becomes the pending fault, so the work that would use the view is skipped.
func (b *backend) scratch(dtype tensor.DType, shape ...int) tensor.View {
	memory, err := b.allocate(elements(shape)*dtype.Size(), b.compute)
	if err != nil {
		b.fail(err)
		memory = &buffer{}
	}
	return contiguous(memory, dtype, shape...)
}

func (b *backend) Free(handle tensor.Buffer) {
	if weight, ok := handle.(*packedWeight); ok {
		for _, part := range weight.parts {
			b.Free(part)
		}
		return
	}
	memory := handle.(*buffer)
	if _, ok := b.live[memory]; !ok {
		return
	}
	delete(b.live, memory)
	b.fail(b.failure("freeing memory", b.inContext(func() error {
		if memory.upload != nil {
			return b.freeBorrowed(memory)
		}
		return b.pool.Free(memory.address, b.compute)
	})))
}

// address returns where a buffer lies, and holds later kernels back until it is uploaded.
func (b *backend) address(handle tensor.Buffer) cu.DevicePtr {
	memory := handle.(*buffer)
	if upload := memory.upload; upload != nil && !upload.awaited {
		b.queue("uploading", func() error {
			err := upload.await(b.compute)
			return errors.Join(upload.err, err)
		})
	}
	return memory.address
}

// start is the address of a view's first element.
func (b *backend) start(v tensor.View) cu.DevicePtr {
	return b.address(v.Buffer) + cu.DevicePtr(v.Offset*v.DType.Size())
}

func (b *backend) Write(dst tensor.View, src []byte) {
	address := b.start(dst)
	b.queue("writing", func() error { return b.writer.send(address, src, b.compute) })
}

// CopyFromPeer leaves the route to the driver, which goes through the host's memory where it must.
func (b *backend) CopyFromPeer(dst, src tensor.View) {
	to, from, size := b.start(dst), b.start(src), elements(dst.Shape)*dst.DType.Size()
	b.queue("copying from another GPU", func() error {
		return cu.MemcpyPeerAsync(to, b.context, from, src.Buffer.(*buffer).context, int64(size), b.compute)
	})
}

func (b *backend) Capacity() int64 { return b.capacity }

// measureCapacity leaves other programs the memory that they hold. It goes in coarse steps, since capacity decides
// which products are merged, and those may round otherwise: a GPU that is nearly idle always gives the same bytes.
func (b *backend) measureCapacity() error {
	free, _, err := cu.MemInfo()
	for b.capacity = b.memory; err == nil && free < b.capacity/8*7; {
		b.capacity = b.capacity / 4 * 3
	}
	return err
}

func (b *backend) Read(dst []byte, src tensor.View) error {
	address := b.start(src)
	if err := b.joinSync(); err != nil || len(dst) == 0 {
		return err
	}
	return b.failure("reading", b.inContext(func() error {
		return cu.MemcpyDtoH(unsafe.Pointer(&dst[0]), address, int64(len(dst)))
	}))
}
