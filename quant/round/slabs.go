package round

import "github.com/requant-project/requant/tensor"

// rounding takes one weight through some stages, a slab at a time.
type rounding struct {
	*search
	weight Weight
	scales *tensor.Tensor
	stages Stages
	// steps are those that were chosen, and stored what Format.Store makes of them. Both are nil without a Store.
	steps, stored []float32
}

func (s *search) roundWeight(weight Weight, scales *tensor.Tensor, stages Stages) (Result, error) {
	result := Result{Kept: stages, Codes: Codes{Codes: make([]byte, 0, weight.Outputs*weight.Inputs)}}
	plain := &rounding{search: s, weight: weight}
	final := &rounding{search: s, weight: weight, scales: scales, stages: stages}
	plain.weight.Divisors = nil
	for _, r := range []*rounding{plain, final} {
		if err := r.settleSteps(); err != nil {
			return result, err
		}
	}
	result.Steps = final.steps
	err := weight.eachSlab(s.ctx, s.dev, func(first int, rows *tensor.Tensor) error {
		w := rows.Transpose(0, 1).Copy()
		result.Signal += scoped(s, func() float64 { return s.measure(w) })
		result.Plain += scoped(s, func() float64 { return s.heldOutError(plain.gridOf(first, w).nearestErrors(w)) })
		final.roundSlab(first, w, &result)
		return nil
	})
	return result, err
}

// settleSteps searches the whole weight first if its steps are stored together, so that
// the codes are chosen against the steps that a loader will see.
func (r *rounding) settleSteps() error {
	if r.Store == nil {
		return nil
	}
	err := r.weight.eachSlab(r.ctx, r.dev, func(first int, rows *tensor.Tensor) error {
		r.steps = append(r.steps, byRows(r.gridOf(first, rows.Transpose(0, 1).Copy()).step)...)
		return nil
	})
	if err == nil {
		r.stored = r.Store(r.steps)
	}
	return err
}

// gridOf returns the grid of the slab that starts at an output.
func (r *rounding) gridOf(first int, w *tensor.Tensor) *grid {
	outputs, groups := w.Dim(1), r.weight.Inputs/r.GroupSize
	if r.stored == nil {
		return r.grid(w, folding{r.scales, r.weight.divisors(r.dev, first, outputs)}, r.stages)
	}
	stored := r.stored[first*groups:][:outputs*groups]
	step := tensor.FromSlice(r.dev, stored, outputs, groups).Transpose(0, 1).Copy()
	zero := r.dev.Zeros(tensor.F32, groups, outputs)
	step = tensor.Where(step.Equal(zero), r.dev.Full(tensor.F32, tiny, groups, outputs), step)
	return &grid{Format: r.Format, step: step, zero: zero}
}

func (r *rounding) roundSlab(first int, w *tensor.Tensor, result *Result) {
	grid := r.gridOf(first, w)
	errors := r.errorsOn(grid, w, r.stages)
	result.Final += r.measure(errors)
	if r.stored == nil {
		result.Steps = append(result.Steps, byRows(grid.stored(grid.step))...)
	}
	if r.weight.KeepUnrounded {
		unrounded := w
		if r.stages.Feedback {
			unrounded = r.residuals(errors).Add(w).Sub(errors)
		}
		result.Unrounded = append(result.Unrounded, byRows(grid.inSteps(unrounded))...)
	}
	grid.appendTo(&result.Codes, chain(errors, w.Sub))
}
