//go:build cuda

package cuda

import (
	"slices"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/cublas"
	"github.com/requant-project/requant/cuda/internal/driver"
	"github.com/requant-project/requant/tensor"
)

// mergeable lists the files whose kernels have a second entry point, which takes a table of calls.
var mergeable = []string{"elementwise", "indexing", "rounding"}

// maxMerged is the most calls in one launch, which gives each a row of its grid.
const maxMerged = 1<<16 - 1

// callKind is what calls must share to be merged: a kernel and its block size, or all of a product but its addresses.
type callKind struct {
	kernel  kernel
	threads int
	product cublas.Product
}

// batch is some queued calls of one kind.
type batch struct {
	callKind
	// args holds each launch's struct. blocks is the sum of their grids, and mostBlocks the largest.
	args               []byte
	blocks, mostBlocks int
	// addresses holds each product's operands.
	addresses cublas.Addresses
	calls     int
	isIssued  bool
}

// merger queues calls while the tasks of a tensor.Device.ForEach take turns.
type merger struct {
	// pause is nil when calls are issued at once.
	pause   func()
	batches []*batch
	// waiting is what the tasks that want to read share, and nil if there are none.
	waiting *sharedSync
}

type sharedSync struct {
	isDone bool
	err    error
}

// Hold implements tensor.Merging.
func (b *backend) Hold(pause func()) { b.pause = pause }

// Room implements tensor.Merging. It leaves half for estimates that are too low, and for the driver's own needs.
func (b *backend) Room() int { return (int(b.capacity) - b.heldBytes()) / 2 }

// join adds a call to the batch of its kind, and returns when that has been issued.
func (b *backend) join(kind callKind, add func(*batch)) {
	i := slices.IndexFunc(b.batches, func(q *batch) bool { return q.callKind == kind && q.calls < maxMerged })
	if i < 0 {
		i, b.batches = len(b.batches), append(b.batches, &batch{callKind: kind})
	}
	queued := b.batches[i]
	add(queued)
	queued.calls++
	for !queued.isIssued {
		b.pause()
	}
}

func (b *backend) joinLaunch(k kernel, blocks, threads int, args []byte) {
	b.join(callKind{kernel: k, threads: threads}, func(q *batch) {
		q.args = append(q.args, args...)
		q.blocks, q.mostBlocks = q.blocks+blocks, max(q.mostBlocks, blocks)
	})
}

func (b *backend) joinProduct(p cublas.Product) {
	shape := p
	shape.Result.Address, shape.Left.Address, shape.Right.Address = 0, 0, 0
	b.join(callKind{product: shape}, func(q *batch) { q.addresses.Add(p) })
}

// joinSync is Sync, once for all the tasks that come to want it.
func (b *backend) joinSync() error {
	if !b.isBusy && b.fault == nil {
		return nil
	}
	if b.pause == nil {
		return b.Sync()
	}
	if b.waiting == nil {
		b.waiting = &sharedSync{}
	}
	shared := b.waiting
	for !shared.isDone {
		b.pause()
	}
	return shared.err
}

// Flush implements tensor.Merging. It issues only the largest batch, so that tasks which have fallen out of step
// wait for each other. The GPU is not waited for while any task can still give it work.
func (b *backend) Flush() {
	if len(b.batches) == 0 {
		*b.waiting = sharedSync{true, b.Sync()}
		b.waiting = nil
		return
	}
	largest := slices.MaxFunc(b.batches, func(x, y *batch) int { return x.calls - y.calls })
	b.batches = slices.DeleteFunc(b.batches, func(q *batch) bool { return q == largest })
	largest.isIssued = true
	if largest.args != nil {
		b.launchBatch(largest)
	} else {
		b.multiplyBatch(largest)
	}
}

func (b *backend) launchBatch(q *batch) {
	if q.calls == 1 {
		b.issue(q.kernel, driver.Grid{Blocks: q.blocks, Rows: 1, Threads: q.threads}, q.args)
		return
	}
	// Every row of the grid has as many blocks, so one large call must not multiply the idle ones without bound.
	blocks := min(q.mostBlocks, max(ceilDiv(q.blocks, q.calls), busyBlocks))
	b.withTable(q.args, func(table cu.DevicePtr) {
		entry := kernel{q.kernel.file, q.kernel.name + "_each"}
		b.issue(entry, driver.Grid{Blocks: blocks, Rows: q.calls, Threads: q.threads}, bytesOf(&table))
	})
}

func (b *backend) multiplyBatch(q *batch) {
	if q.calls == 1 {
		b.queue("multiplying", func() error { return b.blas.Multiply(q.addresses.First(q.product)) })
		return
	}
	b.withTable(q.addresses.Table(), func(table cu.DevicePtr) {
		b.queue("multiplying", func() error { return b.blas.MultiplyEach(q.product, q.calls, table) })
	})
}

// withTable puts some bytes on the GPU for the work that use queues.
func (b *backend) withTable(data []byte, use func(cu.DevicePtr)) {
	table := b.scratch(tensor.Bool, len(data))
	defer b.Free(table.Buffer)
	b.Write(table, data)
	use(b.start(table))
}

func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}
