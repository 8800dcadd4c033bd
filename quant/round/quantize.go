package round

import (
	"cmp"
	"context"
	"errors"
	"math"

	"github.com/requant-project/requant/tensor"
)

// Stages says which stages are on. With none, rounding is plain.
type Stages struct{ Scales, Range, Feedback bool }

// Errors are squared sizes of a layer's outputs on the held-out tokens.
type Errors struct {
	// Signal is that of the source's outputs; Plain and Final are those of the errors
	// under plain rounding and in the result.
	Signal, Plain, Final float64
}

// Result is one quantized weight.
type Result struct {
	Codes
	Errors
	// Kept holds the stages that were used.
	Kept Stages
}

// Task is the linear layers that read one input.
type Task struct {
	Format
	Stages  Stages
	Weights []Weight
	// Fold, if the input's producer can take scales, returns the nearest ones that it can take exactly.
	Fold func(scales []float32) []float32
	// Emit receives each weight's result. It may be called again for a weight, and the last call counts.
	Emit func(index int, result Result) error
}

const (
	// Scales are ranked on so many outputs of so many weights at most.
	rankedOutputs, rankedWeights = 512, 6
	// trialOutputs is how many outputs of a weight each stage is tried on.
	trialOutputs = 128
)

// errWorse says that a weight would end worse than under plain rounding.
var errWorse = errors.New("worse than plain rounding")

type search struct {
	*Input
	Format
	ctx context.Context
	// stages are those of the task that the input allows.
	stages  Stages
	measure func(*tensor.Tensor) float64
	// blocks are the groups' own parts of H, where that was not factored for feedback.
	blocks *tensor.Tensor
}

func (s *search) scope(body func() error) error {
	if err := s.ctx.Err(); err != nil {
		return err
	}
	return s.dev.Scope(body)
}

// Quantize rounds a task's weights. It returns the scales by which it multiplied their
// columns, and by which the caller must divide the producer, or nil.
func (in *Input) Quantize(ctx context.Context, task Task) (scales []float32, err error) {
	s := &search{Input: in, Format: task.Format, ctx: ctx, stages: task.Stages}
	s.stages.Feedback = s.stages.Feedback && in.factor != nil
	s.stages.Scales = s.stages.Scales && task.Fold != nil && len(in.HeldOut) > 0
	err = s.scope(func() error {
		s.measure = in.HeldOut.On(in.dev, in.width)
		if in.hessian != nil {
			s.blocks = diagonalBlocks(in.hessian, task.GroupSize)
		}
		if s.stages.Scales {
			if err := s.scope(func() error { scales, err = s.chooseScales(task); return err }); err != nil {
				return err
			}
		}
		if scales != nil {
			// The scales are shared, so if they fail one weight, all must do without.
			if err := s.roundAll(task, tensor.FromSlice(in.dev, scales, in.width, 1)); !errors.Is(err, errWorse) {
				return err
			}
			scales = nil
		}
		return s.roundAll(task, nil)
	})
	return scales, err
}

func diagonalBlocks(matrix *tensor.Tensor, size int) *tensor.Tensor {
	var blocks []*tensor.Tensor
	for first := 0; first < matrix.Dim(0); first += size {
		blocks = append(blocks, matrix.Narrow(0, first, size).Narrow(1, first, size))
	}
	return tensor.Cat(0, blocks...).Reshape(-1, size, size)
}

// chooseScales searches on H, and keeps what it finds if that helps on the held-out tokens.
func (s *search) chooseScales(task Task) ([]float32, error) {
	count := min(len(task.Weights), rankedWeights)
	var ranked []Weight
	var samples []*tensor.Tensor
	for i := range count {
		// An odd stride takes gates and ups in turn from a mixture's experts.
		weight := task.Weights[i*((len(task.Weights)/count-1)|1)]
		ranked, samples = append(ranked, weight), append(samples, weight.sample(rankedOutputs))
	}
	best, err := s.searchScales(samples)
	if best == nil {
		return nil, err
	}
	scales := task.Fold(best.Float32s())
	best = tensor.FromSlice(s.dev, scales, s.width, 1)
	var gain float64
	for _, weight := range ranked {
		if err := s.scope(func() error {
			sample := weight.sample(trialOutputs)
			without, with := s.try(sample, nil, s.stages), s.try(sample, best, s.stages)
			if with != without {
				gain += (without - with) / (without + with)
			}
			return nil
		}); err != nil {
			return nil, err
		}
	}
	if gain > 0 {
		return scales, nil
	}
	return nil, nil
}

// grid returns the one for a slab of a transposed weight.
func (s *search) grid(w *tensor.Tensor, fold folding, stages Stages) *grid {
	var importance *tensor.Tensor
	if stages.Range {
		importance = cmp.Or(s.blocks, s.importance(stages.Feedback))
	}
	return newGrid(s.Format, fold, w, importance)
}

// errorsOn returns a slab less its rounding.
func (s *search) errorsOn(grid *grid, w *tensor.Tensor, stages Stages) *tensor.Tensor {
	if stages.Feedback {
		return s.feedback(w, grid)
	}
	return grid.nearestErrors(w)
}

// heldOutError is the size of some errors on the held-out tokens, with infinity in place of NaN.
func (s *search) heldOutError(errors *tensor.Tensor) float64 {
	if size := s.measure(errors); !math.IsNaN(size) {
		return size
	}
	return math.Inf(1)
}

// try returns the held-out error of a sample.
func (s *search) try(sample, scales *tensor.Tensor, stages Stages) float64 {
	return s.heldOutError(s.errorsOn(s.grid(sample, folding{scales: scales}, stages), sample, stages))
}

// chooseStages drops each stage that does not lower the held-out error of a sample.
func (s *search) chooseStages(weight Weight, scales *tensor.Tensor) (kept Stages, err error) {
	kept = s.stages
	kept.Scales = scales != nil
	if !kept.Range && !kept.Feedback {
		return kept, nil
	}
	err = s.scope(func() error {
		sample := weight.sample(trialOutputs)
		least := s.try(sample, scales, kept)
		for _, stage := range []*bool{&kept.Feedback, &kept.Range} {
			if *stage {
				*stage = false
				without := s.try(sample, scales, kept)
				*stage, least = least < without, min(least, without)
			}
		}
		return nil
	})
	return kept, err
}

func (s *search) roundAll(task Task, scales *tensor.Tensor) error {
	for index, weight := range task.Weights {
		stages, err := s.chooseStages(weight, scales)
		if err != nil {
			return err
		}
		result, err := s.roundWeight(weight, scales, stages)
		if err == nil && stages != (Stages{}) && !(result.Final <= result.Plain) {
			if scales != nil {
				return errWorse
			}
			result, err = s.roundWeight(weight, nil, Stages{})
		}
		if err != nil {
			return err
		}
		if err := task.Emit(index, result); err != nil {
			return err
		}
	}
	return nil
}
