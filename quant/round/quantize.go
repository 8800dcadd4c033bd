package round

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"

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
	// Emit receives each weight's result, in any order. It may be called again for a weight, and the last call counts.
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
	// chosenStages has, by index, the stages of the weights that were tried along with the scales in use.
	chosenStages map[int]Stages
}

// scoped frees the tensors that body makes. Unlike Device.Scope, it lets an op's panic through.
func (s *search) scoped(body func()) { s.dev.Together(body) }

// Quantize rounds a task's weights. It returns the scales by which it multiplied their
// columns, and by which the caller must divide the producer, or nil.
//
// It is a collective. The members of a group have equal Inputs and round different weights, all with the scales that
// the first to have a weight chooses.
func (in *Input) Quantize(ctx context.Context, task Task) (scales []float32, err error) {
	s := &search{Input: in, Format: task.Format, ctx: ctx, stages: task.Stages}
	s.stages.Feedback = s.stages.Feedback && in.factor != nil
	s.stages.Scales = s.stages.Scales && task.Fold != nil && in.HeldOut != nil
	err = in.dev.Scope(func() error {
		s.measure = Weight{Inputs: in.width}.meter(in.HeldOut)
		s.setGroupSize(task.GroupSize)
		chooser := slices.Index(tensor.AllGatherValue(in.dev, len(task.Weights) > 0), true)
		if s.stages.Scales && in.dev.Rank() == chooser {
			s.scoped(func() { scales = s.chooseScales(task) })
		}
		if scales = tensor.AllGatherValue(in.dev, scales)[max(chooser, 0)]; scales != nil {
			// The scales are shared, so if they fail one weight, all must do without.
			err := s.roundAll(task, tensor.FromSlice(in.dev, scales, in.width, 1))
			isWorse := errors.Is(err, errWorse)
			if err != nil && !isWorse || !slices.Contains(tensor.AllGatherValue(in.dev, isWorse), true) {
				return err
			}
			scales, s.chosenStages = nil, nil
		}
		return s.roundAll(task, nil)
	})
	return scales, err
}

func (s *search) setGroupSize(size int) {
	if s.GroupSize = size; s.hessian != nil {
		s.blocks = chain(s.hessian.DiagonalBlocks(size), (*tensor.Tensor).Copy)
	}
}

// chooseScales searches on H, and keeps what it finds if that helps on the held-out tokens.
func (s *search) chooseScales(task Task) []float32 {
	count := min(len(task.Weights), rankedWeights)
	// An odd stride takes gates and ups in turn from a mixture's experts.
	stride := (len(task.Weights)/count - 1) | 1
	ranked := func(i int) Weight { return task.Weights[i*stride] }
	best := s.searchScales(tensor.Map(s.dev, count, 0, func(i int) *tensor.Tensor {
		return ranked(i).sample(s.dev, rankedOutputs).Keep()
	}))
	if best == nil {
		return nil
	}
	scales := task.Fold(best.Float32s())
	best = tensor.FromSlice(s.dev, scales, s.width, 1)
	// The stages are tried in the same pass, since a GPU goes through the inputs of all the trials at once.
	unscaled, scaled := trial{nil, s.stages}, trial{best, s.stages}
	tried := tensor.Map(s.dev, count, 0, func(i int) map[trial]float64 {
		return s.try(ranked(i), append([]trial{unscaled}, trialsOf(scaled)...))
	})
	var gain float64
	chosen := map[int]Stages{}
	for i, errors := range tried {
		if without, with := errors[unscaled], errors[scaled]; with != without {
			gain += (without - with) / (without + with)
		}
		if cmp.Or(ranked(i).GroupSize, s.GroupSize) == s.GroupSize {
			chosen[i*stride] = helpfulStages(scaled, errors)
		}
	}
	if !(gain > 0) {
		return nil
	}
	s.chosenStages = chosen
	return scales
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

// roundAll rounds the weights, those of one group size together.
func (s *search) roundAll(task Task, scales *tensor.Tensor) error {
	bySize := map[int][]int{}
	for index, weight := range task.Weights {
		size := cmp.Or(weight.GroupSize, task.GroupSize)
		bySize[size] = append(bySize[size], index)
	}
	for _, size := range slices.Sorted(maps.Keys(bySize)) {
		indices := bySize[size]
		err := s.dev.Scope(func() error {
			s.setGroupSize(size)
			s.grouped = s.newGroupedFactor(size, scales)
			return s.dev.Try(len(indices), slabBytes(s.width, task.Weights[indices[0]].slab()), func(i int) error {
				result, isWorse := s.roundBest(task.Weights[indices[i]], indices[i], scales)
				if isWorse {
					return errWorse
				}
				return task.Emit(indices[i], result)
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// roundBest rounds a weight with and without its gradients, and keeps the result that is better on the held-out
// tokens. That must be no worse than plain rounding, which only a weight without scales can fall back on.
func (s *search) roundBest(weight Weight, index int, scales *tensor.Tensor) (best Result, isWorse bool) {
	r := rounding{search: s, weight: weight, meter: weight.meter(s.HeldOut), scales: scales}
	var plain Errors
	stages, isChosen := s.chosenStages[index]
	s.dev.Together(func() { plain = r.plainErrors() }, func() {
		if !isChosen {
			stages = s.chooseStages(weight, scales)
		}
	})
	best = r.round(stages, plain, nil)
	if s.grouped != nil && weight.Fisher.isUsable() {
		all := Stages{Scales: scales != nil, Range: true, Feedback: true, Fisher: true}
		if rival := r.round(all, plain, best.Steps); rival.Final < best.Final {
			best = rival
		}
	}
	switch {
	case best.Kept == Stages{}, best.Final <= best.Plain:
		return best, false
	case scales != nil:
		return best, true
	}
	return r.round(Stages{}, plain, nil), false
}
