package kernel

// PackFeedback lays out an upper triangular factor [size, size] in the order that TryGrids reads it. Weights go in
// pairs, from the last row to the first. A pair has two coefficients for each earlier weight, then its two
// diagonal elements, and then the coefficient of its first weight for its second.
func PackFeedback(dst, factor []float32, size int) []float32 {
	for j := size - 1; j > 0; j -= 2 {
		first, second := factor[j*size:][:size], factor[(j-1)*size:][:size]
		for i := size - 1; i > j; i-- {
			dst = append(dst, first[i]/first[j], second[i]/second[j-1])
		}
		dst = append(dst, first[j], second[j-1], second[j]/second[j-1])
	}
	return dst
}

// TryGrids rounds an even number of weights in turn, with error feedback, on Width grids side by side.
//
// weights holds each weight and then its target, which is the weight plus what other groups have fed back. grids holds
// the steps, their reciprocals and the zeros. It writes errors [weights, Width], and adds each grid's loss to losses.
func (g *Grid) TryGrids(errors, losses, weights, feedback, grids []float32) {
	g.tryGrids(errors, losses, weights, feedback, grids, &g.table)
}

func (level spacing) tryGrids(errors, losses, weights, feedback, grids []float32, table *[32]float32) {
	width := len(losses)
	steps, inverses, zeros := grids[:width], grids[width:2*width], grids[2*width:]
	for pair := 0; pair < len(weights)/2; pair += 2 {
		for member := range 2 {
			j := pair + member
			targets := errors[j*width:][:width]
			for k := range targets {
				targets[k] = weights[2*j+1]
			}
			for i := range j {
				coefficient := feedback[2*i+member]
				if i == pair {
					coefficient = feedback[2*pair+2]
				}
				for k, err := range errors[i*width:][:width] {
					targets[k] += coefficient * err
				}
			}
			for k, target := range targets {
				point := float32(level(target*inverses[k], zeros[k], table) * steps[k])
				miss := (target - point) * feedback[2*pair+member]
				losses[k] += miss * miss
				targets[k] = weights[2*j] - point
			}
		}
		feedback = feedback[2*pair+3:]
	}
}
