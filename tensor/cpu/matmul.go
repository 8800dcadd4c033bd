package cpu

import (
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// A product is cut three ways. The left operand is packed once, a slab of the summed axis at
// a time, and shared. Each task owns a rectangle of the output: it packs a block of the right
// operand into its own L2 cache and streams the slab past it. Only blockSteps affects the
// order of summation, and it does not depend on the number of threads.
const (
	blockSteps = 512       // words of the summed axis in a block
	blockWords = 128 << 10 // words in a block of the right operand: half a typical L2 cache
	slabWords  = 4 << 20   // words of the left operand that are packed at a time
	// packRows is how many rows of the left operand one task packs.
	packRows = 64
	// minTaskRows keeps a task's own packing of the right operand cheap beside its arithmetic.
	minTaskRows = 16 * kernel.TileRows
	// taskProducts is about the fewest multiplications worth handing to another thread.
	taskProducts = 1 << 20
)

// crew runs tasks: a team, or the single thread that owns a scratch.
type crew interface {
	each(tasks int, work func(s *scratch, task int))
	size() int
}

// product is c [m, n] = a [m, k] x b [k, n].
type product[T kernel.Float] struct {
	*engine[T]
	by      *kernel.Multiplier[T]
	m, n, k int
	a, b    matrix
	c       []T

	blockDepth, slabDepth int // elements of the summed axis
	stride                int // words between rows of the slab
	slab                  []T // [blocks, m, stride]
}

// multiplier picks BF16 dot products if they are allowed and the CPU has them.
func (e *engine[T]) multiplier(allowPairs bool) *kernel.Multiplier[T] {
	if allowPairs && e.Paired != nil {
		return e.Paired
	}
	return e.Plain
}

func (e *engine[T]) matMul(dst, a, b tensor.View, precision tensor.Precision) {
	out := flat(dst)
	if out.holds(e.native) {
		e.multiplyBatch(elements[T](out)[:count(dst)], a, b, precision)
		return
	}
	sums, recycle := temporary[T](e.pool, count(dst))
	defer recycle()
	e.multiplyBatch(sums, a, b, precision)
	e.team.split(len(sums), 1, func(s *scratch, from, to int) { e.storeFrom(s, out.from(from), sums[from:to]) })
}

func (e *engine[T]) multiplyBatch(dst []T, a, b tensor.View, precision tensor.Precision) {
	batch, m, k, n := a.Shape[0], a.Shape[1], a.Shape[2], b.Shape[2]
	if b.Strides[0] == 0 && a.Strides[0] == m*a.Strides[1] { // one weight for all: pack it once
		batch, m = 1, batch*m
	}
	by := e.multiplier(precision == tensor.Fast && b.DType == tensor.BF16)
	plan := product[T]{engine: e, by: by, m: m, n: n, k: k}
	slabSize := plan.cut()
	item := func(i int, slab []T) *product[T] {
		p := plan
		p.a, p.b, p.c, p.slab = matrixOf(a, i), matrixOf(b, i), dst[i*m*n:][:m*n], slab
		return &p
	}
	if small := m*n*k < taskProducts*e.team.size(); m*n*k < taskProducts || batch > 1 && (small || batch >= 4*e.team.size()) {
		e.team.split(batch, ceilDiv(m*n*k, taskProducts/taskElements), func(s *scratch, from, to int) {
			slab := take[T](s, slabSize)
			for i := from; i < to; i++ {
				item(i, slab).run(s)
			}
		})
		return
	}
	slab, recycle := temporary[T](e.pool, slabSize)
	defer recycle()
	for i := range batch {
		item(i, slab).run(e.team)
	}
}

func matrixOf(v tensor.View, i int) matrix {
	return matrix{run{v.Buffer.(*buffer), v.DType, v.Offset + i*v.Strides[0], v.Strides[2]}, v.Strides[1]}
}

// cut divides the summed axis into even blocks and slabs, and returns the size of a slab.
func (p *product[T]) cut() int {
	steps := ceilDiv(p.k, p.by.Depth)
	blocks := ceilDiv(steps, blockSteps)
	steps = roundUp(ceilDiv(steps, blocks), band)
	p.blockDepth, p.stride = steps*p.by.Depth, paddedStride(steps)
	blocks = min(blocks, max(1, slabWords/(p.m*steps)))
	p.slabDepth = blocks * p.blockDepth
	return blocks * p.m * p.stride
}

// rectangle is the size of each task's share of the output.
func (p *product[T]) rectangle(threads int) (rows, columns int) {
	panels := ceilDiv(p.n, p.by.Width)
	widest := max(1, blockWords/(p.stride*p.by.Width))
	if threads == 1 {
		return p.m, ceilDiv(panels, ceilDiv(panels, widest)) * p.by.Width
	}
	// Narrow tasks come before short ones, which pack the same columns more than once.
	wanted := 4 * threads
	across := min(panels, roundUp(max(wanted, ceilDiv(panels, widest)), threads))
	columns = ceilDiv(panels, across) * p.by.Width
	down := ceilDiv(wanted, ceilDiv(p.n, columns))
	return max(minTaskRows, roundUp(ceilDiv(p.m, down), kernel.TileRows)), columns
}

func (p *product[T]) run(threads crew) {
	rows, columns := p.rectangle(threads.size())
	across, bands := ceilDiv(p.n, columns), ceilDiv(p.m, packRows)
	for from := 0; from < p.k; from += p.slabDepth {
		blocks := ceilDiv(min(p.slabDepth, p.k-from), p.blockDepth)
		threads.each(blocks*bands, func(s *scratch, task int) {
			block, top := task%blocks, task/blocks*packRows
			start := from + block*p.blockDepth
			p.packLeft(s, p.by, p.slab[(block*p.m+top)*p.stride:], p.stride, p.a.at(top, start),
				min(packRows, p.m-top), min(p.blockDepth, p.k-start))
		})
		threads.each(across*ceilDiv(p.m, rows), func(s *scratch, task int) {
			top, left := task/across*rows, task%across*columns
			p.multiplyRectangle(s, from, blocks, top, left, min(rows, p.m-top), min(columns, p.n-left))
		})
	}
}

// multiplyRectangle adds to a rectangle of the output the blocks of the slab that starts at from.
func (p *product[T]) multiplyRectangle(s *scratch, from, blocks, top, left, rows, columns int) {
	width := p.by.Width
	panels := take[T](s, roundUp(columns, width)*p.blockDepth/p.by.Depth)
	edge := take[T](s, kernel.TileRows*width)
	tile := &kernel.Tile[T]{AStride: p.stride}
	for block := range blocks {
		start := from + block*p.blockDepth
		depth := min(p.blockDepth, p.k-start)
		tile.Steps, tile.Accumulate = ceilDiv(depth, p.by.Depth), start > 0
		p.packRight(s, p.by, panels, tile.Steps*width, p.b.at(start, left), depth, columns)
		for i := top; i < top+rows; i += kernel.TileRows {
			tile.Rows, tile.A = min(kernel.TileRows, top+rows-i), p.slab[(block*p.m+i)*p.stride:]
			tile.Next = tile.A[tile.Rows*p.stride:]
			for j := 0; j < columns; j += width {
				tile.B, tile.C, tile.CStride = panels[j*tile.Steps:], p.c[i*p.n+left+j:], p.n
				if columns-j >= width {
					p.by.Multiply(tile)
				} else {
					p.multiplyEdge(tile, edge, columns-j)
				}
			}
		}
	}
}

// multiplyEdge computes a tile that overhangs the output in a copy of full width.
func (p *product[T]) multiplyEdge(tile *kernel.Tile[T], edge []T, columns int) {
	c, width := tile.C, p.by.Width
	if tile.Accumulate {
		for i := range tile.Rows {
			copy(edge[i*width:], c[i*p.n:][:columns])
		}
	}
	tile.C, tile.CStride = edge, width
	p.by.Multiply(tile)
	for i := range tile.Rows {
		copy(c[i*p.n:][:columns], edge[i*width:])
	}
}
