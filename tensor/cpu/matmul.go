package cpu

import (
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// taskProducts is about the fewest multiplications worth handing to another thread.
const taskProducts = 1 << 20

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
	by := e.multiplier(precision == tensor.Mixed || precision == tensor.Fast && b.DType == tensor.BF16)
	plan := product[T]{engine: e, by: by, m: m, n: n, k: k, b: matrixOf(b, 0)}
	slabSize := plan.cut()
	item := func(i int, slab []T) *product[T] {
		p := plan
		p.a, p.b, p.c, p.slab = matrixOf(a, i), matrixOf(b, i), dst[i*m*n:][:m*n], slab
		return &p
	}
	// A thread takes whole products if they are too small to share, or if there are plenty.
	work, threads := max(m, kernel.TileRows)*n*k, e.team.size()
	byBatch := batch > 1 && (work < taskProducts*threads || batch >= 4*threads && slabSize <= blockWords)
	if work < taskProducts || byBatch {
		e.team.split(batch, ceilDiv(work, taskProducts/taskElements), func(s *scratch, from, to int) {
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
