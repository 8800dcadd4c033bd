package cpu

import (
	"math"

	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// A product is cut three ways. The left operand is packed once, a slab of the summed axis at
// a time, and shared. Each task owns a rectangle of the output: it packs a block of the right
// operand into its own L2 cache and streams the slab past it. Only the depth of a block affects
// the order of summation, and it does not depend on the number of threads.
const (
	blockSteps = 512       // words of the summed axis in a block
	blockWords = 128 << 10 // words in a block of the right operand: half a typical L2 cache
	slabWords  = 4 << 20   // words of the left operand that are packed at a time
	// packRows is how many rows of the left operand one task packs.
	packRows = 64
	// fewRows is the height up to which reading the right operand takes much of the time.
	fewRows = 256
	// maxRounds is the most tasks for each thread.
	maxRounds = 8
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
	adds    bool // the product is added to c

	blockDepth, slabDepth int // elements of the summed axis
	stride                int // words between rows of the slab
	slab                  []T // [blocks, m, stride]
}

// cut divides the summed axis into even blocks and slabs, and returns the size of a slab.
func (p *product[T]) cut() int {
	steps := ceilDiv(p.k, p.by.Depth)
	blocks := ceilDiv(steps, blockSteps)
	if !p.b.columnMajor() && p.m <= fewRows {
		blocks = ceilDiv(steps, blockSteps/4) // shallow blocks are wide, so rows are read in long runs
	}
	steps = roundUp(ceilDiv(steps, blocks), band)
	p.blockDepth, p.stride = steps*p.by.Depth, paddedStride(steps)
	blocks = min(blocks, max(1, slabWords/(p.m*steps)))
	p.slabDepth = blocks * p.blockDepth
	return blocks * p.m * p.stride
}

// share picks the size of each task's rectangle of the output so as to finish soonest. Short
// tasks pack the same columns more than once, narrow ones read the slab more often, and few
// tasks leave threads idle.
func (p *product[T]) share(threads int) (rows, columns int) {
	if threads == 1 {
		return p.m, p.n
	}
	// Rough costs for each element of the summed axis, in multiplications.
	perRow, perColumn, perTask := 4, 20, 0
	switch packed := p.b.buffer.packed != nil; {
	case packed && p.b.columnMajor():
		perColumn = 40
	case packed:
		perColumn, perTask = 40, 16000 // a call of Decode
	case !p.b.columnMajor():
		perTask = 3000 // a cache miss
	}
	best, rounds := math.MaxInt, 1
	if p.symmetric() {
		rounds = maxRounds // tasks differ in length, so there must be many
	}
	for ; rounds <= maxRounds; rounds++ {
		for down := 1; down <= rounds*threads; down *= 2 {
			height := roundUp(ceilDiv(p.m, down), kernel.TileRows)
			width := roundUp(ceilDiv(p.n, rounds*threads/down), p.by.Width)
			task := height*width + height*perRow + width*perColumn + perTask
			// The last thread to finish is taken to be a quarter of a task late.
			if cost := task*ceilDiv(ceilDiv(p.m, height)*ceilDiv(p.n, width), threads) + task/4; cost < best {
				best, rows, columns = cost, height, width
			}
		}
	}
	return rows, columns
}

// blockColumns is the width of a block of the right operand. With few rows to stream past
// it, a narrow block leaves room in the cache for them and for the next block's source.
func (p *product[T]) blockColumns(rows int) int {
	words := blockWords
	if rows <= fewRows && p.b.columnMajor() {
		words /= 4
	}
	return max(1, words/(p.blockDepth/p.by.Depth*p.by.Width)) * p.by.Width
}

// symmetric reports whether the product is some XᵀX, of which only the upper half is computed.
func (p *product[T]) symmetric() bool { return p.m == p.n && p.a == p.b.transposed() }

func (p *product[T]) run(threads crew) {
	rows, columns := p.share(threads.size())
	down, across, bands := ceilDiv(p.m, rows), ceilDiv(p.n, columns), ceilDiv(p.m, packRows)
	for from := 0; from < p.k; from += p.slabDepth {
		blocks := ceilDiv(min(p.slabDepth, p.k-from), p.blockDepth)
		threads.each(blocks*bands, func(s *scratch, task int) {
			block, top := task%blocks, task/blocks*packRows
			start := from + block*p.blockDepth
			p.packLeft(s, p.by, p.slab[(block*p.m+top)*p.stride:], p.stride, p.a.at(top, start),
				min(packRows, p.m-top), min(p.blockDepth, p.k-start))
		})
		threads.each(down*across, func(s *scratch, task int) {
			// Tasks start from the right, where those of a symmetric product are longest.
			top, left := task%down*rows, (across-1-task/down)*columns
			p.multiplyShare(s, from, blocks, rectangle{top, min(p.m, top+rows), left, min(p.n, left+columns)})
		})
	}
	if p.symmetric() {
		threads.each(ceilDiv(p.n, packRows), func(_ *scratch, task int) {
			p.mirror(task*packRows, min(p.n, (task+1)*packRows))
		})
	}
}

// mirror fills in the columns left..right below the diagonal.
func (p *product[T]) mirror(left, right int) {
	for j := left; j < right; j++ {
		for i := j + 1; i < right; i++ {
			p.c[i*p.n+j] = p.c[j*p.n+i]
		}
	}
	for top := right; top < p.n; top += packRows {
		p.Transpose(p.c[top*p.n+left:], p.n, p.c[left*p.n+top:], p.n, right-left, min(packRows, p.n-top))
	}
}

type rectangle struct{ top, bottom, left, right int }

// multiplyShare adds to a rectangle of the output the blocks of the slab that starts at from.
func (p *product[T]) multiplyShare(s *scratch, from, blocks int, share rectangle) {
	width, step := p.by.Width, p.blockColumns(share.bottom-share.top)
	panels := take[T](s, min(step, roundUp(share.right-share.left, width))*p.blockDepth/p.by.Depth)
	edge, tile := take[T](s, kernel.TileRows*width), &kernel.Tile[T]{AStride: p.stride}
	for left := share.left; left < share.right; left += step {
		part := rectangle{share.top, share.bottom, left, min(share.right, left+step)}
		if p.symmetric() {
			part.bottom = min(part.bottom, part.right)
		}
		if part.top >= part.bottom {
			continue
		}
		// While this part is multiplied, the next one's weights arrive from memory.
		tile.Ahead = p.sourceOf(part.right, min(share.right, part.right+step))
		calls := ceilDiv(part.bottom-part.top, kernel.TileRows) * ceilDiv(part.right-left, width)
		tile.AheadStride = min(cacheLine, ceilDiv(len(tile.Ahead), calls*ceilDiv(p.k, p.by.Depth)))
		for block := range blocks {
			start := from + block*p.blockDepth
			depth := min(p.blockDepth, p.k-start)
			tile.Steps, tile.Accumulate = ceilDiv(depth, p.by.Depth), start > 0 || p.adds
			p.packRight(s, p.by, panels, tile.Steps*width, p.b.at(start, left), depth, part.right-left)
			p.multiplyBlock(tile, part, p.slab[block*p.m*p.stride:], panels, edge)
		}
	}
}

// sourceOf returns the right operand's columns left..right if they are one stretch of
// memory that a single slab will use up.
func (p *product[T]) sourceOf(left, right int) []byte {
	columns := p.b.at(0, left).transposed()
	if left == right || !columns.holds(columns.dtype) || columns.rowStride != p.k || p.slabDepth < p.k {
		return nil
	}
	return columns.bytes()[:(right-left)*p.k*columns.dtype.Size()]
}

func (p *product[T]) multiplyBlock(tile *kernel.Tile[T], part rectangle, rows, panels, edge []T) {
	for i := part.top; i < part.bottom; i += kernel.TileRows {
		tile.Rows, tile.A = min(kernel.TileRows, part.bottom-i), rows[i*p.stride:]
		for j := part.left; j < part.right; j += p.by.Width {
			tile.B, tile.C, tile.CStride = panels[(j-part.left)*tile.Steps:], p.c[i*p.n+j:], p.n
			if part.right-j >= p.by.Width {
				p.by.Multiply(tile)
			} else {
				p.multiplyEdge(tile, edge, part.right-j)
			}
			tile.Ahead = tile.Ahead[min(len(tile.Ahead), tile.Steps*tile.AheadStride):]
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
	tile.C, tile.CStride, tile.Spare = edge, width, width-columns
	p.by.Multiply(tile)
	tile.Spare = 0
	for i := range tile.Rows {
		copy(c[i*p.n:][:columns], edge[i*width:])
	}
}

// multiplyPanel runs a tile down so many rows of c and left.
func multiplyPanel[T kernel.Float](by *kernel.Multiplier[T], tile *kernel.Tile[T], c, left, panel []T, rows int) {
	tile.B = panel
	for top := 0; top < rows; top += kernel.TileRows {
		tile.C, tile.A, tile.Rows = c[top*tile.CStride:], left[top*tile.AStride:], min(kernel.TileRows, rows-top)
		by.Multiply(tile)
	}
}
