package cpu

import (
	"math"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// sumBlock is how many rows are added up before their sum joins a column's total.
// Two levels keep the rounding error of a long column small.
const sumBlock = 128

func (e *engine[T]) reduce(op tensor.ReduceOp, dst, src tensor.View) {
	outer, n, inner := src.Shape[0], src.Shape[1], src.Shape[2]
	out, in := flat(dst), flat(src)
	if inner == 1 {
		e.team.split(outer, n, func(s *scratch, from, to int) {
			for ; from < to; from += chunk {
				e.reduceRows(s, op, out.from(from), in.from(from*n), min(chunk, to-from), n)
				s.reset()
			}
		})
		return
	}
	eachStrip(e.team, outer, n, inner, chunk, func(s *scratch, o, left, width int) {
		out, in := out.from(o*inner+left), matrix{in.from(o*n*inner + left), inner}
		switch op {
		case tensor.ReduceSum:
			e.storeFrom(s, out, e.sumColumns(s, in, n, width))
		case tensor.ReduceMin:
			e.storeFrom(s, out, e.foldColumns(s, tensor.OpMin, in, n, width))
		case tensor.ReduceMax:
			e.storeFrom(s, out, e.foldColumns(s, tensor.OpMax, in, n, width))
		default:
			e.argColumns(s, op, elements[int32](out)[:width], in, n)
		}
	})
}

// eachStrip shares out an [outer, n, inner] view in strips that span its middle axis.
func eachStrip(t *team, outer, n, inner, maxWidth int, work func(s *scratch, o, left, width int)) {
	const minWidth = 128
	width := min(inner, maxWidth, roundUp(ceilDiv(outer*inner, t.size()), minWidth))
	strips := ceilDiv(inner, width)
	t.split(outer*strips, n*width, func(s *scratch, from, to int) {
		for strip := from; strip < to; strip++ {
			left := strip % strips * width
			work(s, strip/strips, left, min(width, inner-left))
			s.reset()
		}
	})
}

func (e *engine[T]) reduceRows(s *scratch, op tensor.ReduceOp, dst, src run, rows, n int) {
	results := take[T](s, rows)
	extreme, mark := e.Max, s.used
	if op == tensor.ReduceMin || op == tensor.ReduceArgMin {
		extreme = e.Min
	}
	for i := range rows {
		switch row := e.load(s, src.from(i*n), n); op {
		case tensor.ReduceSum:
			results[i] = T(total(row, e.Sum))
		case tensor.ReduceMin, tensor.ReduceMax:
			results[i] = extreme(row)
		default:
			elements[int32](dst)[i] = int32(e.Find(row, extreme(row)))
		}
		s.release(mark)
	}
	if dst.dtype != tensor.I32 {
		e.storeFrom(s, dst, results)
	}
}

// total adds up the sums of chunks in F64, so that the error does not grow with the length.
func total[T kernel.Float](values []T, sum func([]T) T) float64 {
	var all float64
	for from := 0; from < len(values); from += chunk {
		all += float64(sum(values[from:min(len(values), from+chunk)]))
	}
	return all
}

func (e *engine[T]) foldColumns(s *scratch, op tensor.BinaryOp, src matrix, rows, width int) []T {
	folded := take[T](s, width)
	e.loadInto(s, folded, src.run)
	mark := s.used
	for i := 1; i < rows; i++ {
		e.Binary[op](folded, folded, e.load(s, src.row(i), width))
		s.release(mark)
	}
	return folded
}

func (e *engine[T]) sumColumns(s *scratch, src matrix, rows, width int) []T {
	sums := e.foldColumns(s, tensor.OpAdd, src, min(rows, sumBlock), width)
	mark := s.used
	for top := sumBlock; top < rows; top += sumBlock {
		blockSums := e.foldColumns(s, tensor.OpAdd, src.at(top, 0), min(sumBlock, rows-top), width)
		e.Binary[tensor.OpAdd](sums, sums, blockSums)
		s.release(mark)
	}
	return sums
}

// argColumns finds each column's extreme, then goes up the rows, noting those that equal it.
func (e *engine[T]) argColumns(s *scratch, op tensor.ReduceOp, dst []int32, src matrix, rows int) {
	width, fold := len(dst), tensor.OpMax
	if op == tensor.ReduceArgMin {
		fold = tensor.OpMin
	}
	best := e.foldColumns(s, fold, src, rows, width)
	// Where only moves bits, so row numbers can ride in the low word of a T.
	winners, numbers, equal := take[T](s, width), take[T](s, width), take[byte](s, width)
	mark := s.used
	for i := rows - 1; i >= 0; i-- {
		e.Compare[tensor.OpEqual](equal, e.load(s, src.row(i), width), best)
		reinterpret[int32](numbers)[0] = int32(i)
		e.Fill(numbers, numbers[0])
		e.Where(winners, equal, numbers, winners)
		s.release(mark)
	}
	castStrided(dst, 1, reinterpret[int32](winners), sizeOf[T]()/4, width)
	for j, value := range best {
		if math.IsNaN(float64(value)) {
			dst[j] = int32(e.Find(e.load(s, src.transposed().row(j), rows), value))
			s.release(mark)
		}
	}
}
