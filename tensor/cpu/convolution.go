package cpu

import "github.com/requant-project/requant/tensor"

func (e *engine[T]) causalConv(dst, x, weight tensor.View, reverse bool) {
	batch, tokens, channels, taps := x.Shape[0], x.Shape[1], x.Shape[2], weight.Shape[0]
	weights := matrix{flat(weight), channels}
	e.team.split(batch*tokens, channels, func(s *scratch, from, to int) {
		for row := from; row < to; row++ {
			sequence, step := row/tokens, row%tokens
			outputs := matrixOf(dst, sequence).inOrder(tokens, reverse)
			inputs := matrixOf(x, sequence).inOrder(tokens, reverse)
			for left := 0; left < channels; left += chunk {
				n, out := min(chunk, channels-left), outputs.row(step).from(left)
				sums, terms := e.target(s, out, n), take[T](s, n)
				multiply := func(products []T, back int) {
					input, tap := inputs.row(step-back).from(left), weights.row(taps-1-back).from(left)
					e.Binary[tensor.OpMul](products, e.load(s, input, n), e.load(s, tap, n))
				}
				multiply(sums, 0)
				for back := 1; back < min(taps, step+1); back++ {
					multiply(terms, back)
					e.Binary[tensor.OpAdd](sums, sums, terms)
				}
				e.store(s, out, sums)
				s.reset()
			}
		}
	})
}

// inOrder returns a matrix of so many rows as it is, or with its last row first.
func (m matrix) inOrder(rows int, reverse bool) matrix {
	if reverse {
		return matrix{m.row(rows - 1), -m.rowStride}
	}
	return m
}
