// Package calibrate makes the units of a calibrated conversion: one decoder block each, in order.
//
// Calibration reads the source's own hidden states, so it depends on no earlier result. Tuning also reads those of
// the output so far. Both pass from unit to unit in files, and can always be computed again from the plan's tokens.
package calibrate

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/convert"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant/awq"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// Lender lends a device to some work.
type Lender func(work func(*tensor.Device) error) error

// Block makes one block's unit, unless an earlier run has.
func Block(ctx context.Context, j *work.Job, task job.UnitTask, lend Lender, progress stream.Progress) (job.Unit, error) {
	return makeBlock(ctx, j, task, lend, progress, statisticsBudget)
}

func makeBlock(ctx context.Context, j *work.Job, task job.UnitTask, lend Lender, progress stream.Progress, budget int64) (unit job.Unit, err error) {
	planned := j.Plan.Calibration
	if planned == nil || task.Index < planned.FirstUnit || task.Index >= len(j.Plan.Units) || task.Previous != nil && !job.IsToken(task.Previous.Attempt) {
		return unit, job.Refuse("unit %d is not a block that the plan calibrates", task.Index)
	}
	unit, found, err := reuse(ctx, j, task.Index)
	if !found && err == nil {
		err = lend(func(dev *tensor.Device) error {
			b := &block{Job: j, ctx: ctx, task: task, layer: task.Index - planned.FirstUnit, progress: progress, budget: budget}
			return dev.Scope(func() error { unit, err = b.make(dev); return err })
		})
	}
	if err == nil && unit.Fault == "" && task.Index == len(j.Plan.Units)-1 {
		err = sweepSpills(ctx, j, len(j.Plan.Units))
	}
	return unit, err
}

// reuse is convert.Reuse for a unit that also needs its figures.
func reuse(ctx context.Context, j *work.Job, index int) (job.Unit, bool, error) {
	unit, found, err := convert.Reuse(ctx, j, index, func(unit job.Unit, shard *safetensors.File) (bool, error) {
		if unit.Source != "" {
			return false, nil // the source's checksum has changed
		}
		written, err := j.Store.Stat(ctx, shard.Path())
		if err != nil {
			return false, err
		}
		return plan.UnchangedSince(j.Source.Checkpoint, written.Modified)
	})
	if found {
		figures, unreadable := storage.ReadFile(ctx, j.Store, j.Units.File(index, unit.Attempt, validate.CalibrationExtension))
		found = unreadable == nil && json.Valid(figures)
	}
	return unit, found, err
}

// block is one attempt at a unit.
type block struct {
	*work.Job
	ctx      context.Context
	task     job.UnitTask
	layer    int
	progress stream.Progress
	budget   int64

	dev     *tensor.Device
	model   *model.Stored
	attempt *convert.Attempt
	stages  awq.Stages
	doubt   awq.Doubt
	// parts holds the unit's weights by name.
	parts map[string]*part
	// expertTokens counts the tokens that reached each routed expert.
	expertTokens map[int]int
	// exact is the source's hidden states. drift is the output's, which trails a block behind, and is followed only for tuning.
	exact, drift *trail
	// data and tuning are what the block was trained on, and how that went.
	data   *tune.Data
	tuning *report.Tuning
	// saving finishes the file of activations that was last written.
	saving errgroup.Group
	// rounded and toRound count the elements of the weights that are quantized.
	rounded, toRound int64
}

func (b *block) open(dev *tensor.Device) (err error) {
	dev.SetPrecision(tensor.Fast)
	on := b.Plan.Encoding.StagesOn()
	b.stages = awq.Stages{Scales: slices.Contains(on, job.StageScales), Range: slices.Contains(on, job.StageRange), Feedback: slices.Contains(on, job.StageFeedback)}
	b.dev = dev
	if b.model, err = model.Open(dev, b.Source); err != nil {
		return err
	}
	b.doubt = awq.DoubtOf(b.Plan.Calibration.Windows, b.model.Vocabulary)
	b.exact = b.startTrail(trail{extension: spillExtension, owner: "source", layer: b.layer, withLayer: func(layer int, use func(*model.Block) error) error {
		return withBlock(b.ctx, b.model, layer, use)
	}})
	b.drift = b.startTrail(trail{extension: driftExtension, owner: "output", layer: b.layer - 1, withLayer: b.withFinished})
	return b.survey()
}

// withFinished lends an earlier block as its unit stores it.
func (b *block) withFinished(layer int, use func(*model.Block) error) error {
	index := b.Plan.Calibration.FirstUnit + layer
	unit, found, err := b.finishedUnit(index)
	if !found {
		return cmp.Or(err, fmt.Errorf("block %d is no longer in the work folder", layer))
	}
	shard, err := b.OpenShards(b.ctx, b.task.Files, b.Units.Shard(index, unit.Attempt))
	if err != nil {
		return err
	}
	defer shard.Close()
	return b.withBlockOf(shard, layer, use)
}

// finishedUnit prefers the attempt that the workflow accepted, since a stalled twin may have replaced the record.
func (b *block) finishedUnit(index int) (unit job.Unit, found bool, err error) {
	if index == b.task.Index-1 && b.task.Previous != nil {
		return *b.task.Previous, true, nil
	}
	return b.Units.Recorded(b.ctx, index)
}

// The phases of a block's work.
const (
	gatheringPhase = iota
	roundingPhase
	tuningPhase
)

// phase reports the progress of one. Tuning takes longer than the others together.
func (b *block) phase(phase int) stream.Progress {
	switch {
	case !b.isTuned():
		return b.progress.Part(phase, 2)
	case phase == tuningPhase:
		return b.progress.Part(1, 2)
	}
	return b.progress.Part(phase, 4)
}

func (b *block) make(dev *tensor.Device) (unit job.Unit, err error) {
	if err := b.open(dev); err != nil {
		return unit, err
	}
	if b.attempt, err = convert.NewAttempt(b.ctx, b.Job, b.task); err != nil {
		return unit, err
	}
	defer b.attempt.Close()
	defer func() { b.tidy(err == nil && unit.Fault == "") }()
	if err := cmp.Or(b.quantize(), b.saving.Wait()); err != nil {
		return unit, err
	}
	if b.isTuned() {
		if err := b.tune(); err != nil {
			return unit, err
		}
	}
	if err := b.write(); err != nil {
		return unit, err
	}
	return b.attempt.Finish(b.ctx, b.examine)
}

// tidy deletes the attempt's hidden states, but for those that the next unit needs. What it misses, a later block's sweep finds.
func (b *block) tidy(hasSucceeded bool) {
	_ = b.saving.Wait()
	ctx, cancel := storage.CleanupContext(b.ctx)
	defer cancel()
	trails := []*trail{b.exact}
	if b.isTuned() {
		trails = append(trails, b.drift)
	}
	for _, t := range trails {
		if !hasSucceeded {
			_ = b.Store.RemoveAll(ctx, b.attempt.Path(t.extension))
		}
		for parity := range 2 {
			_ = b.Store.RemoveAll(ctx, t.replayPath(parity))
		}
	}
}

// quantize goes through the block's inputs from last to first, since a layer's rows take the scales of the input that it produces.
func (b *block) quantize() error {
	if err := sweepSpills(b.ctx, b.Job, b.task.Index-1); err != nil {
		return err
	}
	b.expertTokens = map[int]int{}
	mappings := slices.DeleteFunc(b.model.Mappings(b.layer), func(m model.Mapping) bool { return len(b.quantizedOf(m)) == 0 })
	slices.Reverse(mappings)
	for number, pass := range passes(mappings, b.budget) {
		err := b.dev.Scope(func() error {
			moments, err := b.gather(pass, number == 0)
			for i := 0; err == nil && i < len(pass); i++ {
				err = b.dev.Scope(func() error { return b.quantizeInput(pass[i], moments[i]) })
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return b.foldDense()
}

// quantizeInput rounds the layers that read one input. moments is nil if there are no tokens.
func (b *block) quantizeInput(mapping model.Mapping, moments *awq.Moments) (err error) {
	consumers := b.quantizedOf(mapping)
	input := awq.Cold(b.dev, widthOf(mapping))
	if moments != nil {
		if mapping.Expert != model.AllTokens {
			b.expertTokens[mapping.Expert] = moments.Tokens
		}
		if input, err = moments.Finish(b.stages.Feedback, b.doubt); errors.Is(err, awq.ErrNotFinite) {
			return consumers[0].source.Refuse("cannot be calibrated: %v", err)
		} else if err != nil {
			return err
		}
	}
	task := awq.Task{
		Format: consumers[0].grid.Format,
		Stages: b.stages,
		Emit:   func(index int, result awq.Result) error { return b.accept(consumers[index], result) },
	}
	for _, consumer := range consumers {
		consumer.probe, task.Weights = input.Probe, append(task.Weights, consumer.weight)
	}
	fold, canFold := b.foldOf(mapping)
	if canFold {
		task.Fold = fold.realize
	}
	scales, err := input.Quantize(b.ctx, task)
	if scales != nil {
		fold.apply(scales)
	}
	return err
}
