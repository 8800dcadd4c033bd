//go:build cuda

package cuda

import (
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/driver"
	"github.com/requant-project/requant/tensor"
)

const (
	// uploadLanes is how many buffers are staged at once: one core cannot fill a PCIe link.
	uploadLanes  = 4
	stagingSlots = 4
	slotBytes    = 2 << 20
)

// staging is a ring of pinned slots. The GPU reads one while the host fills the next. Small copies share a slot, so
// that the host does not wait for the GPU at each.
type staging struct {
	memory []byte
	sent   [stagingSlots]cu.Event
	// slot is the one being filled, of which so many bytes are used.
	slot, used int
}

func (b *backend) openStaging() (err error) {
	if b.writer, err = b.newStaging(); err != nil {
		return err
	}
	for range uploadLanes {
		lane, err := b.newStaging()
		if err != nil {
			return err
		}
		b.lanes <- lane
	}
	return nil
}

func (b *backend) newStaging() (*staging, error) {
	memory, err := driver.AllocPinned(stagingSlots * slotBytes)
	if err != nil {
		return nil, fmt.Errorf("allocating pinned memory: %w", err)
	}
	b.undo = append(b.undo, func() error { return cu.MemFreeHost(unsafe.Pointer(&memory[0])) })
	s := &staging{memory: memory}
	for i := range s.sent {
		if s.sent[i], err = cu.MakeEvent(cu.DisableTiming); err != nil {
			return nil, fmt.Errorf("creating an event: %w", err)
		}
		b.undo = append(b.undo, func() error { return cu.DestroyEvent(&s.sent[i]) })
	}
	return s, nil
}

// send queues a copy to the GPU, and has finished with host on return.
func (s *staging) send(address cu.DevicePtr, host []byte, stream cu.Stream) error {
	for chunk := range slices.Chunk(host, slotBytes) {
		if s.used+len(chunk) > slotBytes {
			if err := s.nextSlot(stream); err != nil {
				return err
			}
		}
		place := s.memory[s.slot*slotBytes+s.used:]
		s.used += len(chunk)
		if err := copyMapped(place, chunk); err != nil {
			return err
		}
		if err := cu.MemcpyHtoDAsync(address, unsafe.Pointer(&place[0]), int64(len(chunk)), stream); err != nil {
			return err
		}
		address += cu.DevicePtr(len(chunk))
	}
	return nil
}

// nextSlot moves on, once the GPU has read what the next slot held.
func (s *staging) nextSlot(stream cu.Stream) error {
	if err := s.sent[s.slot].Record(stream); err != nil {
		return err
	}
	s.slot, s.used = (s.slot+1)%stagingSlots, 0
	return s.sent[s.slot].Synchronize()
}

// copyMapped copies from memory that may be a mapped file, which can vanish under its reader.
func copyMapped(dst, src []byte) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = errors.New("memory fault: a mapped file was truncated or became unreadable")
		}
	}()
	copy(dst, src)
	return nil
}

// upload tracks the asynchronous copy of a borrowed buffer to the GPU.
type upload struct {
	staged  chan struct{} // closed once the host's bytes are read, and err and event are set
	err     error
	event   cu.Event // follows the last copy or, once the buffer is freed, its last use
	awaited bool
}

// await makes a stream's later work wait for the upload.
func (u *upload) await(stream cu.Stream) error {
	<-u.staged
	err := stream.Wait(u.event, 0)
	u.awaited = err == nil && u.err == nil
	return err
}

func (b *backend) Borrow(host []byte) (tensor.Buffer, error) {
	u := &upload{staged: make(chan struct{})}
	err := b.inContext(func() (err error) {
		u.event, err = cu.MakeEvent(cu.DisableTiming)
		return err
	})
	if err != nil {
		return nil, b.failure("creating an event", err)
	}
	// Memory from the compute stream would not be ready until every queued kernel had run.
	memory, err := b.allocate(len(host), b.uploads)
	if err != nil {
		return nil, errors.Join(err, b.inContext(func() error { return cu.DestroyEvent(&u.event) }))
	}
	memory.upload = u
	go func() {
		defer close(u.staged)
		lane := <-b.lanes
		u.err = b.inContext(func() error {
			return errors.Join(lane.send(memory.address, host, b.uploads), u.event.Record(b.uploads))
		})
		b.lanes <- lane
	}()
	return memory, nil
}

// freeBorrowed also keeps uploads from running so far ahead of the kernels that they fill the GPU.
func (b *backend) freeBorrowed(memory *buffer) error {
	b.retired = append(b.retired, memory)
	return errors.Join(
		memory.upload.await(b.compute),
		b.pool.Free(memory.address, b.compute),
		memory.upload.event.Record(b.compute),
		b.retire(int(b.memory/8)))
}

// retire forgets freed uploads that kernels are done with, and waits until the rest are at most limit bytes.
func (b *backend) retire(limit int) (err error) {
	pending := 0
	for _, memory := range b.retired {
		pending += memory.size
	}
	for len(b.retired) > 0 {
		oldest := b.retired[0]
		event := &oldest.upload.event
		if pending <= limit && errors.Is(event.Query(), cu.NotReady) {
			break
		}
		err = errors.Join(err, event.Synchronize(), cu.DestroyEvent(event))
		b.retired, pending = b.retired[1:], pending-oldest.size
	}
	return err
}
