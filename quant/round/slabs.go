package round

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

// rounding takes one weight through some stages, a slab at a time.
type rounding struct {
	*search
	weight Weight
	meter  meter
	scales *tensor.Tensor
	stages Stages
	// With a Format.Store, draft is the steps of a first search, and nearestStored rounds others to go with them.
	draft         []float32
	nearestStored StepRounder
}

// plainErrors measures the weight's signal, and its error under plain rounding.
func (r rounding) plainErrors() (total Errors) {
	r.weight.Divisors, r.scales, r.stages = nil, nil, Stages{}
	r.draftSteps()
	slabs := mapSlabs(r.ctx, r.dev, r.weight, func(first int, rows *tensor.Tensor) (slab Errors) {
		w := transposed(rows)
		errors := r.gridOf(first, w).nearestErrors(w)
		r.dev.Together(
			func() { slab.Signal = r.meter(first, w) },
			func() { slab.Plain = infinityForNaN(r.meter(first, errors)) })
		return slab
	})
	for _, slab := range slabs {
		total.Signal += slab.Signal
		total.Plain += slab.Plain
	}
	return total
}

// round rounds the weight, and adds its error to those of plain rounding. A draft, if there is one, saves
// searching for another.
func (r rounding) round(stages Stages, plain Errors, draft []float32) Result {
	r.stages, r.draft = stages, draft
	r.draftSteps()
	elements := r.weight.Outputs * r.weight.Inputs
	groups := elements / r.GroupSize
	codes := Codes{Codes: make([]byte, elements), Zeros: make([]byte, groups), Steps: make([]float32, groups)}
	if r.weight.KeepUnrounded {
		codes.Unrounded = make([]float32, elements)
	}
	if stages.Fisher {
		codes.Draft = r.draft
	} else {
		copy(codes.Steps, r.draft)
	}
	result := Result{Codes: codes, Errors: plain, Kept: stages}
	roundSlab := func(first int, rows *tensor.Tensor) float64 { return r.roundSlab(first, transposed(rows), codes) }
	for _, slabError := range mapSlabs(r.ctx, r.dev, r.weight, roundSlab) {
		result.Final += slabError
	}
	return result
}

// draftSteps searches the whole weight first if its steps are stored together, so that
// the codes are chosen against the steps that a loader will see.
func (r *rounding) draftSteps() {
	if r.Store == nil {
		r.draft = nil
		return
	}
	if r.draft == nil {
		r.draft = slices.Concat(mapSlabs(r.ctx, r.dev, r.weight, func(first int, rows *tensor.Tensor) []float32 {
			return byRows(r.gridOf(first, transposed(rows)).step)
		})...)
	}
	r.nearestStored = r.Store(r.draft)
}

// gridOf returns the grid of the slab that starts at an output.
func (r *rounding) gridOf(first int, w *tensor.Tensor) *grid {
	outputs, groups := w.Dim(1), r.weight.Inputs/r.GroupSize
	if r.nearestStored == nil {
		return r.grid(w, folding{r.scales, r.weight.divisors(r.dev, first, outputs)}, r.stages)
	}
	stored := r.nearestStored.each(first*groups, r.draft[first*groups:][:outputs*groups])
	step := nonzero(transposed(tensor.FromSlice(r.dev, stored, outputs, groups)))
	return &grid{Format: r.Format, step: step, zero: r.dev.Zeros(tensor.F32, groups, outputs)}
}

// nonzero makes steps safe to divide by.
func nonzero(steps *tensor.Tensor) *tensor.Tensor {
	dev := steps.Device()
	return tensor.Where(steps.Equal(dev.Zeros(tensor.F32)), dev.Full(tensor.F32, tiny), steps)
}

// roundSlab writes one slab's part of the codes, and returns its error on the held-out tokens.
func (r *rounding) roundSlab(first int, w *tensor.Tensor, codes Codes) (slabError float64) {
	var grid *grid
	var errors, residuals *tensor.Tensor
	if r.stages.Fisher {
		grid, errors, residuals = r.roundTwoSided(first, w)
	} else {
		grid = r.gridOf(first, w)
		errors = r.errorsOn(grid, w, r.stages)
		if r.weight.KeepUnrounded && r.stages.Feedback {
			residuals = r.residuals(errors)
		}
	}
	firstElement, firstGroup := first*r.weight.Inputs, first*r.weight.Inputs/r.GroupSize
	r.dev.Together(
		func() { slabError = r.meter(first, errors) },
		func() {
			points := chain(w.Sub(errors), grid.inSteps, transposed)
			points.ReadCodes(codes.Codes[firstElement:][:w.Len()], r.Levels)
		},
		func() { transposed(grid.zero).ReadCodes(codes.Zeros[firstGroup:][:grid.zero.Len()], nil) },
		func() {
			if r.Store == nil {
				copy(codes.Steps[firstGroup:], byRows(grid.stored(grid.step)))
			} else if r.stages.Fisher {
				copy(codes.Steps[firstGroup:], byRows(grid.step))
			}
		})
	if r.weight.KeepUnrounded {
		unrounded := w
		if residuals != nil {
			unrounded = residuals.Add(w).Sub(errors)
		}
		copy(codes.Unrounded[firstElement:], byRows(grid.inSteps(unrounded)))
	}
	return slabError
}
