package round

import "github.com/requant-project/requant/tensor"

// rounding takes one weight through some stages, a slab at a time.
type rounding struct {
	*search
	weight Weight
	scales *tensor.Tensor
	stages Stages
	meter  meter
	// With a Format.Store, draft is the steps of a first search, and nearestStored rounds others to go with them.
	draft         []float32
	nearestStored StepRounder
}

func (s *search) newRounding(weight Weight, scales *tensor.Tensor, stages Stages) *rounding {
	return &rounding{search: s, weight: weight, scales: scales, stages: stages, meter: weight.meter(s.dev, s.HeldOut)}
}

// plainErrors measures a weight's signal, and its error under plain rounding.
func (s *search) plainErrors(weight Weight) (errors Errors, err error) {
	weight.Divisors = nil
	plain := s.newRounding(weight, nil, Stages{})
	if err := plain.draftSteps(); err != nil {
		return errors, err
	}
	err = weight.eachSlab(s.ctx, s.dev, func(first int, rows *tensor.Tensor) error {
		w := transposed(rows)
		errors.Signal += scoped(s, func() float64 { return plain.meter(first, w) })
		errors.Plain += infinityForNaN(plain.meter(first, plain.gridOf(first, w).nearestErrors(w)))
		return nil
	})
	return errors, err
}

// roundWeight rounds a weight, and adds its error to those of plain rounding. A draft, if there is one, saves
// searching for another.
func (s *search) roundWeight(
	weight Weight, scales *tensor.Tensor, stages Stages, plain Errors, draft []float32,
) (result Result, err error) {
	result = Result{Errors: plain, Kept: stages, Codes: Codes{Codes: make([]byte, 0, weight.Outputs*weight.Inputs)}}
	err = s.dev.Scope(func() error {
		r := s.newRounding(weight, scales, stages)
		r.draft = draft
		if err := r.draftSteps(); err != nil {
			return err
		}
		if stages.Fisher {
			result.Draft = r.draft
		} else {
			result.Steps = r.draft
		}
		return weight.eachSlab(s.ctx, s.dev, func(first int, rows *tensor.Tensor) error {
			r.roundSlab(first, transposed(rows), &result)
			return nil
		})
	})
	return result, err
}

// draftSteps searches the whole weight first if its steps are stored together, so that
// the codes are chosen against the steps that a loader will see.
func (r *rounding) draftSteps() (err error) {
	if r.Store == nil {
		r.draft = nil
		return nil
	}
	if r.draft == nil {
		err = r.weight.eachSlab(r.ctx, r.dev, func(first int, rows *tensor.Tensor) error {
			r.draft = append(r.draft, byRows(r.gridOf(first, transposed(rows)).step)...)
			return nil
		})
	}
	if err == nil {
		r.nearestStored = r.Store(r.draft)
	}
	return err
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

func (r *rounding) roundSlab(first int, w *tensor.Tensor, result *Result) {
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
	result.Final += r.meter(first, errors)
	if r.Store == nil {
		result.Steps = append(result.Steps, byRows(grid.stored(grid.step))...)
	} else if r.stages.Fisher {
		result.Steps = append(result.Steps, byRows(grid.step)...)
	}
	if r.weight.KeepUnrounded {
		unrounded := w
		if residuals != nil {
			unrounded = residuals.Add(w).Sub(errors)
		}
		result.Unrounded = append(result.Unrounded, byRows(grid.inSteps(unrounded))...)
	}
	grid.appendTo(&result.Codes, chain(errors, w.Sub))
}
