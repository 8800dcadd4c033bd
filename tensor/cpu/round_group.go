package cpu

import (
	"math"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// RoundGroup implements tensor.Rounding.
func (b *Backend) RoundGroup(errors, chosen, w, carried, factor, step, zero tensor.View, levels *tensor.Levels) {
	defer b.keepFault("round group", trapFaults())
	size, n, candidates, grid := w.Shape[0], w.Shape[1], step.Shape[1], kernel.NewGrid(b.level, levels)
	out, best, in, carries := floats(errors), elements[int32](flat(chosen)), floats(w), floats(carried)
	upper, steps, zeros, width := floats(factor), floats(step), floats(zero), grid.Width
	feedback, recycle := temporary[float32](&b.pool, size*size)
	defer recycle()
	feedback = kernel.PackFeedback(feedback[:0], upper, size)

	b.team.split(n, size*candidates, func(s *scratch, from, to int) {
		weights, grids := take[float32](s, 2*size), take[float32](s, 3*width)
		tried, losses := take[float32](s, size*width), take[float32](s, width)
		for column := from; column < to; column++ {
			for i := range size {
				j := size - 1 - i
				weights[2*i] = in[j*n+column]
				weights[2*i+1] = weights[2*i] + carries[j*n+column]/upper[j*size+j]
			}
			least := float32(math.NaN())
			for first := 0; first < candidates; first += width {
				at := column*candidates + first
				for k, step := range steps[at:][:width] {
					grids[k], grids[width+k] = step, 1/step
				}
				copy(grids[2*width:], zeros[at:])
				clear(losses)
				grid.TryGrids(tried, losses, weights, feedback, grids)
				winner := -1
				for k, loss := range losses {
					if loss < least || least != least {
						winner, least = k, loss
					}
				}
				if winner < 0 {
					continue
				}
				best[column] = int32(first + winner)
				for i := range size {
					out[(size-1-i)*n+column] = tried[i*width+winner]
				}
			}
		}
	})
}
