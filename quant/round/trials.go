package round

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

// trial is one way to round.
type trial struct {
	scales *tensor.Tensor
	stages Stages
}

// try returns the held-out error of a sample of a weight under each trial.
func (s *search) try(weight Weight, trials []trial) map[trial]float64 {
	sample := weight.sample(s.dev, checkedOutputs)
	sizes := each(s.ctx, s.dev, len(trials), slabBytes(s.width, checkedOutputs), func(i int) float64 {
		grid := s.grid(sample, folding{scales: trials[i].scales}, trials[i].stages)
		return infinityForNaN(s.measure(0, s.errorsOn(grid, sample, trials[i].stages)))
	})
	errors := map[trial]float64{}
	for i, size := range sizes {
		errors[trials[i]] = size
	}
	return errors
}

// trialsOf lists a trial with and without each of feedback and the range search. One of the four goes unused, but
// trying all at once spares a GPU a wait for each decision.
func trialsOf(full trial) (trials []trial) {
	for _, feedback := range slices.Compact([]bool{false, full.stages.Feedback}) {
		for _, searchesRange := range slices.Compact([]bool{false, full.stages.Range}) {
			stages := Stages{Scales: full.stages.Scales, Range: searchesRange, Feedback: feedback}
			trials = append(trials, trial{full.scales, stages})
		}
	}
	return trials
}

// helpfulStages drops each stage of a trial that does not lower the error.
func helpfulStages(kept trial, errors map[trial]float64) Stages {
	for _, stage := range []*bool{&kept.stages.Feedback, &kept.stages.Range} {
		with := errors[kept]
		*stage = false
		*stage = with < errors[kept]
	}
	return kept.stages
}

// chooseStages returns the stages that lower the held-out error of a sample of a weight.
func (s *search) chooseStages(weight Weight, scales *tensor.Tensor) Stages {
	full := trial{scales, s.stages}
	full.stages.Scales = scales != nil
	if !s.stages.Range && !s.stages.Feedback {
		return full.stages
	}
	return helpfulStages(full, s.try(weight, trialsOf(full)))
}
