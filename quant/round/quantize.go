package round

import (
	"cmp"
	"context"
	"errors"
	"math"

	"github.com/requant-project/requant/tensor"
)

// Stages says which stages are on. With none, rounding is plain.
type Stages struct {
	Scales, Range, Feedback bool
	// Fisher is two-sided rounding, which searches the range with feedback. Only a Result sets it: a task
	// tries it on each Weight that has a Fisher.
	Fisher bool
}

// Errors are sums of squares of a layer's outputs on the held-out tokens. Where the layer has gradients, the
// outputs are weighed by held-out ones.
type Errors struct {
	// Signal is of the source's outputs. Plain is of their errors under plain rounding, and Final in the result.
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
	// Candidate scales are ranked on at most rankedOutputs outputs of each of rankedWeights weights.
	rankedOutputs, rankedWeights = 512, 6
	// checkedOutputs is how many outputs of a weight each stage is checked on.
	checkedOutputs = 128
)

// errWorse says that a weight would end worse than under plain rounding.
var errWorse = errors.New("worse than plain rounding")

// search is the state of one Task.
type search struct {
	*Input
	Format
	ctx context.Context
	// stages are those of the task that the input allows.
	stages Stages
	// measure counts all outputs alike, and so takes any sample of them.
	measure meter
	// blocks are the groups' diagonal blocks of H. They are nil if H was factored for feedback.
	blocks *tensor.Tensor
	// grouped is for the scales in use, and nil without gradients.
	grouped *groupedFactor
}

// scoped frees the tensors that compute makes. Like a tensor op, it panics with an error, which Quantize returns.
func scoped[T any](s *search, compute func() T) (result T) {
	err := s.dev.Scope(func() error {
		result = compute()
		return s.ctx.Err()
	})
	if failed, isOp := errors.AsType[*tensor.Error](err); isOp {
		panic(failed)
	} else if err != nil {
		panic(&tensor.Error{Op: "Quantize", Err: err})
	}
	return result
}

// Quantize rounds a task's weights. It returns the scales by which it multiplied their
// columns, and by which the caller must divide the producer, or nil.
func (in *Input) Quantize(ctx context.Context, task Task) (scales []float32, err error) {
	s := &search{Input: in, Format: task.Format, ctx: ctx, stages: task.Stages}
	s.stages.Feedback = s.stages.Feedback && in.factor != nil
	s.stages.Scales = s.stages.Scales && task.Fold != nil && len(in.HeldOut) > 0
	err = in.dev.Scope(func() error {
		s.measure = Weight{Inputs: in.width}.meter(in.dev, in.HeldOut)
		s.setGroupSize(task.GroupSize)
		if s.stages.Scales {
			scales = scoped(s, func() []float32 { return s.chooseScales(task) })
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

func (s *search) setGroupSize(size int) {
	if s.GroupSize = size; s.hessian != nil {
		s.blocks = diagonalBlocks(s.hessian, size)
	}
}

func diagonalBlocks(matrix *tensor.Tensor, size int) *tensor.Tensor {
	var blocks []*tensor.Tensor
	for first := 0; first < matrix.Dim(0); first += size {
		blocks = append(blocks, matrix.Narrow(0, first, size).Narrow(1, first, size))
	}
	return tensor.Cat(0, blocks...).Reshape(-1, size, size)
}

// chooseScales searches on H, and keeps what it finds if that helps on the held-out tokens.
func (s *search) chooseScales(task Task) []float32 {
	count := min(len(task.Weights), rankedWeights)
	ranked, samples := make([]Weight, count), make([]*tensor.Tensor, count)
	for i := range count {
		// An odd stride takes gates and ups in turn from a mixture's experts.
		ranked[i] = task.Weights[i*((len(task.Weights)/count-1)|1)]
		samples[i] = ranked[i].sample(rankedOutputs)
	}
	best := s.searchScales(samples)
	if best == nil {
		return nil
	}
	scales := task.Fold(best.Float32s())
	best = tensor.FromSlice(s.dev, scales, s.width, 1)
	var gain float64
	for _, weight := range ranked {
		if without, with := s.try(weight, nil, s.stages), s.try(weight, best, s.stages); with != without {
			gain += (without - with) / (without + with)
		}
	}
	if gain > 0 {
		return scales
	}
	return nil
}

// grid chooses the grid of a slab of a transposed weight.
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

func infinityForNaN(size float64) float64 {
	if math.IsNaN(size) {
		return math.Inf(1)
	}
	return size
}

// try returns the held-out error of a sample of a weight.
func (s *search) try(weight Weight, scales *tensor.Tensor, stages Stages) float64 {
	return scoped(s, func() float64 {
		sample := weight.sample(checkedOutputs)
		return infinityForNaN(s.measure(0, s.errorsOn(s.grid(sample, folding{scales: scales}, stages), sample, stages)))
	})
}

// chooseStages drops each stage that does not lower the held-out error of a sample.
func (s *search) chooseStages(weight Weight, scales *tensor.Tensor) Stages {
	kept := s.stages
	kept.Scales = scales != nil
	if !kept.Range && !kept.Feedback {
		return kept
	}
	least := s.try(weight, scales, kept)
	for _, stage := range []*bool{&kept.Feedback, &kept.Range} {
		if *stage {
			*stage = false
			without := s.try(weight, scales, kept)
			*stage = least < without
			least = min(least, without)
		}
	}
	return kept
}

func (s *search) roundAll(task Task, scales *tensor.Tensor) error {
	return s.dev.Scope(func() error {
		for index, weight := range task.Weights {
			if size := cmp.Or(weight.GroupSize, task.GroupSize); index == 0 || size != s.GroupSize {
				s.setGroupSize(size)
				s.grouped.free()
				s.grouped = s.newGroupedFactor(size, scales)
			}
			var result Result
			err := s.dev.Scope(func() (err error) {
				result, err = s.roundBest(weight, scales)
				return err
			})
			if err != nil {
				return err
			}
			if err := task.Emit(index, result); err != nil {
				return err
			}
		}
		return nil
	})
}

// roundBest rounds a weight with and without its gradients, and keeps the result that is better on the held-out
// tokens. That must be no worse than plain rounding.
func (s *search) roundBest(weight Weight, scales *tensor.Tensor) (Result, error) {
	plain, err := s.plainErrors(weight)
	if err != nil {
		return Result{}, err
	}
	best, err := s.roundWeight(weight, scales, s.chooseStages(weight, scales), plain, nil)
	if err == nil && s.grouped != nil && weight.Fisher.isUsable() {
		var rival Result
		all := Stages{Scales: scales != nil, Range: true, Feedback: true, Fisher: true}
		if rival, err = s.roundWeight(weight, scales, all, plain, best.Steps); rival.Final < best.Final {
			best = rival
		}
	}
	switch {
	case err != nil, best.Kept == Stages{}, best.Final <= best.Plain:
		return best, err
	case scales != nil:
		return best, errWorse
	}
	return s.roundWeight(weight, nil, Stages{}, plain, nil)
}
