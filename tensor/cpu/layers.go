package cpu

import (
	"math"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// eachRow shares out the rows of a [rows, n] view.
func (e *engine[T]) eachRow(v tensor.View, work func(s *scratch, i int)) {
	e.team.split(v.Shape[0], v.Shape[1], func(s *scratch, from, to int) {
		for i := from; i < to; i++ {
			work(s, i)
			s.reset()
		}
	})
}

// mapRows computes each row of dst from the same row of x.
func (e *engine[T]) mapRows(dst, x tensor.View, f func(s *scratch, out, row []T)) {
	n, outputs, inputs := x.Shape[1], flat(dst), flat(x)
	e.eachRow(x, func(s *scratch, i int) {
		out := e.target(s, outputs.from(i*n), n)
		f(s, out, e.load(s, inputs.from(i*n), n))
		e.store(s, outputs.from(i*n), out)
	})
}

func (e *engine[T]) rmsNorm(dst, x, weight tensor.View, epsilon float64) {
	weights := flat(weight)
	e.mapRows(dst, x, func(s *scratch, out, row []T) {
		scale := 1 / math.Sqrt(total(row, e.SumSquares)/float64(len(row))+epsilon)
		e.ScaledProduct(out, row, e.load(s, weights, len(row)), T(scale))
	})
}

// shiftFor is what to subtract from a row with this maximum before exponentiating.
// An infinite maximum would turn itself into NaN.
func shiftFor[T kernel.Float](maximum T) T {
	if math.IsInf(float64(maximum), 0) {
		return 0
	}
	return maximum
}

func (e *engine[T]) softmax(dst, x tensor.View) {
	e.mapRows(dst, x, func(_ *scratch, out, row []T) { e.softmaxRow(out, row, noSink) })
}

// noSink is the logit of a sink that takes no probability.
var noSink = math.Inf(-1)

// softmaxRow takes the softmax of row and of one more logit, the sink, whose probability it returns.
func (e *engine[T]) softmaxRow(out, row []T, sink float64) float64 {
	shift, sum := e.Max(row), 0.0
	for from := 0; from < len(row); from += chunk {
		to := min(len(row), from+chunk)
		sum += float64(e.ExpSum(out[from:to], row[from:to], shift))
	}
	sinkWeight := math.Exp(sink - float64(shift))
	e.Affine(out, out, T(1/(sum+sinkWeight)), 0)
	return 1 / (1 + sum/sinkWeight) // sinkWeight may have overflowed
}

func (e *engine[T]) logSumExp(lse, x tensor.View) {
	n, results, inputs := x.Shape[1], elements[T](flat(lse)), flat(x)
	e.eachRow(x, func(s *scratch, i int) {
		row, unused := e.load(s, inputs.from(i*n), n), take[T](s, min(n, chunk))
		shift := shiftFor(e.Max(row))
		sum := total(row, func(part []T) T { return e.ExpSum(unused[:len(part)], part, shift) })
		results[i] = T(float64(shift) + math.Log(sum))
	})
}

func (e *engine[T]) kl(kl, p, q, lseP, lseQ tensor.View) {
	n, results, ps, qs := p.Shape[1], elements[T](flat(kl)), flat(p), flat(q)
	normP, normQ := elements[T](flat(lseP)), elements[T](flat(lseQ))
	e.eachRow(p, func(s *scratch, i int) {
		var sum float64
		for from, end := i*n, (i+1)*n; from < end; from += chunk {
			width := min(chunk, end-from)
			logitsP, logitsQ := e.load(s, ps.from(from), width), e.load(s, qs.from(from), width)
			sum += float64(e.Divergence(logitsP, logitsQ, normP[i], normQ[i]))
			s.reset()
		}
		results[i] = T(sum)
	})
}

func (e *engine[T]) rope(dst, x, cos, sin tensor.View) {
	tokens, d := x.Shape[1], x.Shape[3]
	width, half := x.Shape[2]*d, d/2
	outputs, inputs, cosines, sines := flat(dst), flat(x), flat(cos), flat(sin)
	e.team.split(x.Shape[0]*tokens, width, func(s *scratch, from, to int) {
		for i := from; i < to; i++ {
			angles := i % tokens * half
			cos, sin := e.load(s, cosines.from(angles), half), e.load(s, sines.from(angles), half)
			out, heads := e.target(s, outputs.from(i*width), width), e.load(s, inputs.from(i*width), width)
			for head := 0; head < width; head += d {
				e.Rotate(cos, sin, out[head:head+d], heads[head:head+d])
			}
			e.store(s, outputs.from(i*width), out)
			s.reset()
		}
	})
}
