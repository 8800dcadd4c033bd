// Package calibrate makes the units of a calibrated conversion: one decoder block each.
//
// Calibration reads the source's own hidden states, so it depends on no earlier result. A block saves its output a batch
// at a time, and the next block can follow one batch behind on another worker. Tuning also reads the hidden states of
// the quantized blocks before, so tuned blocks run in order. Hidden states can always be computed again from the tokens.
package calibrate

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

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
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// Hooks connect a block to the worker that runs it.
type Hooks struct {
	// Lend lends a device to some work.
	Lend     func(work func(*tensor.Device) error) error
	Progress stream.Progress
	// OnFirstBatch is called when the next block can start, unless that has to wait for this one to finish.
	// It may be called again, and must not block.
	OnFirstBatch func()
}

// defaultPatience allows for a slow store between two workers.
const defaultPatience = 5 * time.Second

// maxUncommitted bounds the files of hidden states that are on their way to the store, which may hold them in memory.
const maxUncommitted = 2

// Block makes one block's unit, unless an earlier run has.
func Block(ctx context.Context, j *work.Job, task job.UnitTask, hooks Hooks) (job.Unit, error) {
	b := &block{Job: j, Hooks: hooks, ctx: ctx, task: task, budget: statisticsBudget, patience: defaultPatience}
	return b.reuseOrMake()
}

func (b *block) reuseOrMake() (job.Unit, error) {
	planned, index, previous := b.Plan.Calibration, b.task.Index, b.task.Previous
	isBlock := planned != nil && index >= planned.FirstUnit && index < len(b.Plan.Units)
	if !isBlock || previous != nil && !job.IsToken(previous.Attempt) {
		return job.Unit{}, job.Refuse("unit %d is not a block that the plan calibrates", index)
	}
	unit, found, err := reuse(b.ctx, b.Job, index)
	if !found && err == nil {
		err = b.Lend(func(dev *tensor.Device) error {
			return dev.Scope(func() error {
				unit, err = b.make(dev)
				return err
			})
		})
	}
	if err != nil || unit.Fault != "" {
		return unit, err
	}
	// The block's input has no other reader, and the last block's output has none at all.
	return unit, b.Units.RemoveStates(b.ctx, func(writer int) bool {
		return writer == index-1 || writer == index && index == len(b.Plan.Units)-1 || isSpent(b.task, writer)
	})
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
	Hooks
	ctx  context.Context
	task job.UnitTask
	// budget bounds the statistics that are gathered at once.
	budget int64
	// patience is the least time to wait for a batch of input. It is zero if no other block is saving any.
	patience time.Duration

	layer int
	// batches groups the windows of calibration tokens.
	batches [][][]int32
	dev     *tensor.Device
	model   *model.Stored
	attempt *convert.Attempt
	stages  round.Stages
	shift   round.DomainShift
	// parts holds the unit's weights by name.
	parts map[string]*part
	// expertTokens counts the tokens that reached each routed expert.
	expertTokens map[int]int
	// sourceStates go through the source's blocks. outputStates go through the quantized ones, and only for tuning.
	sourceStates, outputStates *hiddenStates
	// data and tuning are what the block was trained on, and how that went.
	data   *tune.Data
	tuning *report.Tuning
	// saving commits the files of hidden states in the background.
	saving errgroup.Group
	// rounded and toRound count the elements of the weights that are quantized.
	rounded, toRound int64
}

func (b *block) open(dev *tensor.Device) (err error) {
	dev.SetPrecision(tensor.Fast)
	on := b.Plan.Encoding.StagesOn()
	b.stages = round.Stages{
		Scales:   slices.Contains(on, job.StageScales),
		Range:    slices.Contains(on, job.StageRange),
		Feedback: slices.Contains(on, job.StageFeedback),
	}
	b.dev = dev
	if b.model, err = model.Open(dev, b.Source); err != nil {
		return err
	}
	b.shift = round.EstimateShift(b.Plan.Calibration.Windows, b.model.Vocabulary)
	b.openStates()
	return b.survey()
}

func (b *block) openStates() {
	planned := b.Plan.Calibration
	b.layer = b.task.Index - planned.FirstUnit
	if len(planned.Windows) > 0 {
		b.batches = slices.Collect(slices.Chunk(planned.Windows, batchWindows(len(planned.Windows[0]))))
	}
	if b.task.Previous != nil {
		b.patience = 0
	}
	b.saving.SetLimit(maxUncommitted)
	withSource := func(layer int, use func(*model.Block) error) error { return withBlock(b.ctx, b.model, layer, use) }
	b.sourceStates = &hiddenStates{block: b, owner: "source", withLayer: withSource, firstWriter: planned.FirstUnit}
	// A quantized block can run only once its unit is finished, so the next unit runs it.
	b.outputStates = &hiddenStates{block: b, owner: "output", withLayer: b.withFinished, firstWriter: planned.FirstUnit + 1}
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

// finishedUnit prefers the attempt that the workflow accepted, since a stalled attempt may have replaced the record.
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
		return b.Progress.Part(phase, 2)
	case phase == tuningPhase:
		return b.Progress.Part(1, 2)
	}
	return b.Progress.Part(phase, 4)
}

func (b *block) make(dev *tensor.Device) (unit job.Unit, err error) {
	if err := b.open(dev); err != nil {
		return unit, err
	}
	if b.attempt, err = convert.NewAttempt(b.ctx, b.Job, b.task); err != nil {
		return unit, err
	}
	defer b.attempt.Close()
	if err := b.quantize(); err != nil {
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
	return b.attempt.Finish(b.ctx, b.verify)
}

// quantize goes through the block's inputs from last to first,
// since a layer's rows take the scales of the input that it produces.
func (b *block) quantize() (err error) {
	defer func() {
		saveErr := b.saving.Wait()
		err = cmp.Or(err, saveErr)
	}()
	b.expertTokens = map[int]int{}
	mappings := slices.DeleteFunc(b.model.Mappings(b.layer), func(m model.Mapping) bool { return len(b.quantizedOf(m)) == 0 })
	slices.Reverse(mappings)
	for number, pass := range passes(mappings, b.budget) {
		err := b.dev.Scope(func() error {
			statistics, err := b.gather(pass, number == 0)
			for i := 0; err == nil && i < len(pass); i++ {
				err = b.dev.Scope(func() error { return b.quantizeInput(pass[i], statistics[i]) })
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return b.foldDense()
}

// quantizeInput rounds the layers that read one input. statistics is nil if there are no tokens.
func (b *block) quantizeInput(mapping model.Mapping, statistics *round.Statistics) (err error) {
	consumers := b.quantizedOf(mapping)
	input := round.Uncalibrated(b.dev, widthOf(mapping))
	if statistics != nil {
		if mapping.Expert != model.AllTokens {
			b.expertTokens[mapping.Expert] = statistics.Tokens
		}
		if input, err = statistics.Finish(b.stages.Feedback, b.shift); errors.Is(err, round.ErrNotFinite) {
			return consumers[0].source.Refuse("cannot be calibrated: %v", err)
		} else if err != nil {
			return err
		}
	}
	task := round.Task{
		Format: consumers[0].grid.Format,
		Stages: b.stages,
		Emit:   func(index int, result round.Result) error { return b.accept(consumers[index], result) },
	}
	for _, consumer := range consumers {
		consumer.heldOut, task.Weights = input.HeldOut, append(task.Weights, consumer.weight)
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
