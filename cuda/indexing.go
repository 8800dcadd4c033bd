//go:build cuda

package cuda

import (
	"errors"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/tensor"
)

// The work is cut up by these constants and the shapes alone, so that every GPU sums in the same order.
const (
	busyBlocks        = 1024 // enough to fill any GPU
	elementsPerThread = 32   // fewer are not worth a second pass
)

// reduceArgs is the twin of ReduceArgs in kernels/indexing.cu.
type reduceArgs struct {
	values, source                     array
	places, sourcePlaces               cu.DevicePtr
	op                                 int
	columns, n, inner, width, segments int
}

func (b *backend) Reduce(op tensor.ReduceOp, dst, src tensor.View) {
	outer, n, inner := src.Shape[0], src.Shape[1], src.Shape[2]
	wantsPlaces := op == tensor.ReduceArgMin || op == tensor.ReduceArgMax
	args := reduceArgs{source: b.array(src), op: int(op), columns: outer * inner, n: n, inner: inner}

	blocks, depth := args.arrange()
	if segments := min(busyBlocks/blocks, n/(depth*elementsPerThread)); segments > 1 {
		values, places := b.scratch(tensor.F32, outer, segments, inner), b.scratch(tensor.I32, outer, segments, inner)
		defer b.Free(values.Buffer)
		defer b.Free(places.Buffer)
		args.values, args.places = b.array(values), b.start(places)
		b.launchReduce(args, segments)
		args.source, args.sourcePlaces, args.n = args.values, args.places, segments
	}
	if wantsPlaces {
		args.values, args.places = array{}, b.start(dst)
	} else {
		args.values, args.places = b.array(dst), 0
	}
	b.launchReduce(args, 1)
}

// arrange shapes a block so that a warp reads neighbouring elements, and no thread is without one.
// It returns the blocks needed for one segment, and the threads that share a column.
func (a *reduceArgs) arrange() (blocks, depth int) {
	depth = min(blockThreads/min(ceilPowerOfTwo(a.inner), warpThreads), ceilPowerOfTwo(a.n))
	a.width = blockThreads / depth
	return ceilDiv(a.columns, a.width), depth
}

func (b *backend) launchReduce(args reduceArgs, segments int) {
	blocks, _ := args.arrange()
	args.segments = segments
	launch(b, kernel{"indexing", "reduce"}, blocks*segments, blockThreads, &args)
}

// indexArgs is the twin of IndexArgs in kernels/indexing.cu.
type indexArgs struct {
	table, picked                     array
	index                             cu.DevicePtr
	strides                           [3]int
	outer, rows, picks, inner, owners int
	fault                             cu.DevicePtr
}

func (b *backend) newIndexArgs(table, picked, index tensor.View) *indexArgs {
	b.indexed = true
	return &indexArgs{
		table: b.array(table), picked: b.array(picked), index: b.start(index), strides: [3]int(index.Strides),
		outer: table.Shape[0], rows: table.Shape[1], picks: picked.Shape[1], inner: table.Shape[2],
		fault: b.indexFault.address,
	}
}

func (b *backend) Gather(dst, src, index tensor.View) {
	args := b.newIndexArgs(src, dst, index)
	args.table.verbatim()
	args.picked.verbatim()
	launchItems(b, kernel{"indexing", "gather"}, elements(dst.Shape), args)
}

func (b *backend) ScatterAdd(dst, src, index tensor.View) {
	if dst.DType.Size() == 2 {
		sums := b.converted(dst, tensor.F32) // so that each element is rounded once
		defer b.Free(sums.Buffer)
		b.ScatterAdd(sums, src, index)
		b.Copy(dst, sums)
		return
	}
	args := b.newIndexArgs(dst, src, index)
	columns := args.outer * args.inner
	enoughOwners := ceilDiv(busyBlocks*warpThreads, columns)
	args.owners = ceilPowerOfTwo(min(args.rows, ceilDiv(args.picks, elementsPerThread), enoughOwners))
	launchItems(b, kernel{"indexing", "scatter_add"}, columns*args.owners, args)
}

// topKArgs is the twin of TopKArgs in kernels/indexing.cu.
type topKArgs struct {
	places     cu.DevicePtr
	source     array
	rows, n, k int
}

func (b *backend) TopK(dst, src tensor.View) {
	rows, n := src.Shape[0], src.Shape[1]
	args := topKArgs{b.start(dst), b.array(src), rows, n, dst.Shape[1]}
	launch(b, kernel{"indexing", "top_k"}, rows, teamFor(n), &args)
}

func (b *backend) openIndexFault() (err error) {
	if b.indexFault, err = b.allocate(tensor.I32.Size(), b.compute); err != nil {
		return err
	}
	return b.clearIndexFault()
}

func (b *backend) clearIndexFault() error {
	return cu.MemsetD32Async(b.indexFault.address, 0, 1, b.compute)
}

// collectIndexFault returns an error if a kernel met an index out of range. All kernels must have finished.
func (b *backend) collectIndexFault() {
	if !b.indexed {
		return
	}
	b.indexed = false
	b.fail(b.failure("indexing", b.inContext(func() error {
		var raised int32
		err := cu.MemcpyDtoH(unsafe.Pointer(&raised), b.indexFault.address, int64(unsafe.Sizeof(raised)))
		if err != nil || raised == 0 {
			return err
		}
		return errors.Join(errors.New("an index is out of range"), b.clearIndexFault())
	})))
}
