package round

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

// outputRounds is how many batches a slab's outputs are rounded in. Each makes up for the errors of those before it.
// A batch has at least fewestOutputs, or its products would be too thin to be quick.
const outputRounds, fewestOutputs = 32, 16

// groupedFactor is the Cholesky factor of an input's H for rounding one whole group at a time. The groups are in
// act-order, and so are the channels inside each. Scales have been applied to it.
type groupedFactor struct {
	factor           *tensor.Tensor
	channels, groups permutation
}

// newGroupedFactor returns nil if the input has no gradients, or its H cannot be factored.
func (in *Input) newGroupedFactor(groupSize int, scales *tensor.Tensor) *groupedFactor {
	if in.blended == nil {
		return nil
	}
	energy := diagonalOf(in.blended)
	ridge := tensor.FromSlice(in.dev, energy).Affine(float64(in.damping), float64(in.floor))
	importance := tensor.FromSlice(in.dev, energy).Add(ridge)
	if scales != nil {
		importance = importance.Div(scales.Mul(scales).Reshape(-1))
	}
	var groupOrder, channelOrder []int32
	var importances []float32
	in.dev.Together(
		func() { groupOrder = ascending(importance.Reshape(-1, groupSize).Sum(1).Float32s()) },
		func() { importances = importance.Float32s() })
	for _, group := range groupOrder {
		first := int(group) * groupSize
		for _, channel := range ascending(importances[first:][:groupSize]) {
			channelOrder = append(channelOrder, int32(first)+channel)
		}
	}
	f := &groupedFactor{channels: newPermutation(in.dev, channelOrder), groups: newPermutation(in.dev, groupOrder)}
	ordered := reorder(in.blended.Detach(), f.channels.forward)
	if f.factor, _ = dampedFactor(ordered, ridge.IndexSelect(0, f.channels.forward), 1, 0); f.factor == nil {
		return nil
	}
	if scales != nil {
		unscaled := f.factor
		f.factor = unscaled.Div(scales.IndexSelect(0, f.channels.forward).Reshape(-1))
		unscaled.Free()
	}
	return f
}

// twoSided rounds one slab so as to lower tr(G Δ H Δᵀ). Inside it, weights have their scales applied, and both their
// axes are in the order of rounding.
type twoSided struct {
	*rounding
	// first is the slab's first output, and outputs lists the others' positions in it.
	first   int
	outputs []int32
	// These get one part for each round, last outputs first: [groups or inputs, outputs in the round].
	steps, zeros, residuals []*tensor.Tensor
}

// roundTwoSided returns the grid that it chose for a transposed slab, the slab less its rounding and, if the weight
// asks for Unrounded, how far each rounded value lay from its point.
func (r *rounding) roundTwoSided(first int, w *tensor.Tensor) (chosen *grid, errors, residuals *tensor.Tensor) {
	chosen = &grid{Format: r.Format, folding: folding{r.scales, r.weight.divisors(r.dev, first, w.Dim(1))}}
	scaled := chosen.grouped(w).Reshape(w.Shape()...)
	factor, order := r.weight.Fisher.outputOrder(first)
	t := &twoSided{rounding: r, first: first, outputs: order.channels}
	rows := chain(scaled, along(r.grouped.channels.forward), transposed, along(order.forward))
	defer rows.Free()

	if factor == nil {
		errors = rows.Sub(t.roundOutputs(0, rows))
	} else {
		perRound := max(fewestOutputs, (rows.Dim(0)+outputRounds-1)/outputRounds)
		errors = factor.BackSubstitute(perRound, rows.Dim(1), func(at int, block, carried *tensor.Tensor) *tensor.Tensor {
			own := rows.Narrow(0, at, block.Dim(0))
			return own.Sub(t.roundOutputs(at, own.Add(invertUpper(block).MatMul(carried))))
		})
	}

	// restore takes [outputs, inputs or groups] back to the layout of w.
	restore := func(t *tensor.Tensor, inputs permutation) *tensor.Tensor {
		return chain(t, along(order.inverse), transposed, along(inputs.inverse))
	}
	join := func(parts []*tensor.Tensor) *tensor.Tensor {
		slices.Reverse(parts)
		return chain(tensor.Cat(1, parts...), transposed)
	}
	unscale := func(t *tensor.Tensor) *tensor.Tensor {
		if r.scales == nil {
			return t
		}
		defer t.Free()
		return t.Div(r.scales)
	}
	chosen.step, chosen.zero = restore(join(t.steps), r.grouped.groups), restore(join(t.zeros), r.grouped.groups)
	if r.weight.KeepUnrounded {
		residuals = unscale(restore(join(t.residuals), r.grouped.channels))
	}
	return chosen, unscale(restore(errors, r.grouped.channels)), residuals
}

func along(order *tensor.Tensor) func(*tensor.Tensor) *tensor.Tensor {
	return func(t *tensor.Tensor) *tensor.Tensor { return t.IndexSelect(0, order) }
}

func transposed(t *tensor.Tensor) *tensor.Tensor {
	view := t.Transpose(0, 1)
	defer view.Free()
	return view.Copy()
}

// roundOutputs rounds the rows [outputs, inputs] that start at a position in the slab, and returns their points.
// Each group tries many grids with error feedback, and keeps the best.
func (t *twoSided) roundOutputs(at int, rows *tensor.Tensor) *tensor.Tensor {
	w, factor := transposed(rows), t.grouped.factor
	steps, zeros := t.candidatesFor(t.outputs[at:][:rows.Dim(0)], w)
	errors, best := w.RoundGroups(factor, steps, zeros, t.Levels)
	best = best.Unsqueeze(2)
	// The caller's scope ends with this round.
	t.steps = append(t.steps, steps.Gather(2, best).Squeeze(2).Keep())
	t.zeros = append(t.zeros, zeros.Gather(2, best).Squeeze(2).Keep())
	if t.weight.KeepUnrounded {
		t.residuals = append(t.residuals, residualsOf(factor, errors).Keep())
	}
	return w.Sub(errors).Transpose(0, 1)
}

// candidatesFor returns the grids to try on a transposed weight that holds some of the slab's outputs.
func (t *twoSided) candidatesFor(outputs []int32, w *tensor.Tensor) (steps, zeros *tensor.Tensor) {
	g := &grid{Format: t.Format}
	if t.weight.Divisors != nil {
		divisors := make([]float32, len(outputs))
		for i, output := range outputs {
			divisors[i] = t.weight.Divisors[t.first+int(output)]
		}
		g.divisors = tensor.FromSlice(t.dev, divisors, len(outputs), 1)
	}
	steps, zeros = g.candidates(w.Reshape(-1, t.GroupSize, w.Dim(1)))
	if t.nearestStored == nil {
		return steps, zeros
	}
	values, groups, count := steps.Float32s(), t.grouped.groups.channels, steps.Dim(2)
	for i, group := range groups {
		for j, output := range outputs {
			t.nearestStored((t.first+int(output))*len(groups)+int(group), values[(i*len(outputs)+j)*count:][:count])
		}
	}
	return nonzero(tensor.FromSlice(t.dev, values, steps.Shape()...)), zeros
}
