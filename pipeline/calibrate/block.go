// Package calibrate makes the units of a calibrated conversion: one decoder block each.
//
// Calibration reads the source's own hidden states, so it depends on no earlier result. A block saves its output one
// batch at a time, and the next block can follow a batch behind on another worker. Tuning also reads the hidden states
// of the quantized blocks before, so tuned blocks run in order.
package calibrate

import (
	"context"
	"encoding/json"
	"slices"
	"sync/atomic"
	"time"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/convert"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// Hooks connect a block to the worker that runs it.
type Hooks struct {
	// WithDevices waits until the job's devices on this host are free, and runs work on them.
	WithDevices func(work func(tensor.Group) error) error
	Progress    stream.Progress
	// OnFirstBatch is called when the next block can start, unless that has to wait for this one to finish.
	// It may be called again, and must not block.
	OnFirstBatch func()
}

// block is one attempt at a unit.
type block struct {
	*work.Job
	Hooks
	ctx  context.Context
	task job.UnitTask
	// budget bounds the bytes of the statistics that a device gathers at once.
	budget int64
	// patience is the least time to wait for a batch of input from a block that is still running.
	patience time.Duration

	layer int
	// group shares the windows and the rounding. dev, its first member, does all else.
	group     tensor.Group
	dev       *tensor.Device
	placement placement
	model     *model.Stored
	// freeWeights takes the source's block off the devices.
	freeWeights func()
	mappings    []model.Mapping
	attempt     *convert.Attempt
	stages      round.Stages
	shift       round.DomainShift
	// params holds the unit's weights by name.
	params map[string]*param
	// expertTokens counts the tokens that reached each routed expert.
	expertTokens map[int]int
	// gradientsNotFinite says that some weights had to be rounded without them.
	gradientsNotFinite bool
	// sourcePass goes through the source's blocks. outputPass goes through the quantized ones, and only for tuning.
	sourcePass, outputPass *pass.Pass
	// data is what the block was tuned on, and tuning has the losses.
	data   *tune.Data
	tuning *report.Tuning
	// rounded and toRound count the elements of the weights that are quantized.
	rounded atomic.Int64
	toRound int64
}

// Block makes one block's unit, unless an earlier run has.
func Block(ctx context.Context, j *work.Job, task job.UnitTask, hooks Hooks) (job.Unit, error) {
	const patience = 5 * time.Second // allows for a slow store between two workers
	b := &block{Job: j, Hooks: hooks, ctx: ctx, task: task, budget: statisticsBudget, patience: patience}
	return b.reuseOrMake()
}

func (b *block) reuseOrMake() (job.Unit, error) {
	planned, index, previous := b.Plan.Calibration, b.task.Index, b.task.Previous
	isBlock := planned != nil && index >= planned.FirstUnit && index < len(b.Plan.Units)
	if !isBlock || previous != nil && !job.IsToken(previous.Attempt) {
		return job.Unit{}, job.Refuse("unit %d is not a block that the plan calibrates", index)
	}
	unit, found, err := b.reuse()
	if !found && err == nil {
		err = b.WithDevices(func(group tensor.Group) error {
			return group.Scope(func() error {
				unit, err = b.make(group)
				return err
			})
		})
	}
	if err != nil || unit.Fault != "" {
		return unit, err
	}
	// The block's input has no other reader, and the last block's output has none at all.
	return unit, b.Units.RemoveStates(b.ctx, func(writer int) bool {
		return writer == index-1 || writer == index && index == len(b.Plan.Units)-1 || b.isConsumed(writer)
	})
}

// reuse is convert.Reuse for a unit that also needs its figures and, if a search will read it, its fold factors.
func (b *block) reuse() (job.Unit, bool, error) {
	recheck := func(unit job.Unit, shard *safetensors.File) (bool, error) {
		if unit.Source != "" {
			return false, nil // the source's checksum has changed
		}
		written, err := b.Store.Stat(b.ctx, shard.Path())
		if err != nil {
			return false, err
		}
		return plan.UnchangedSince(b.Source.Checkpoint, written.Modified)
	}
	unit, found, err := convert.Reuse(b.ctx, b.Job, b.task.Index, recheck)
	has := func(extension string) bool {
		path := b.Units.File(b.task.Index, unit.Attempt, extension)
		readable, _ := work.ReadJSON(b.ctx, b.Store, path, new(json.RawMessage)) // else the unit is made again
		return readable
	}
	isSearched := b.Plan.Search != nil && b.Plan.Search.Found == nil
	return unit, found && has(work.FiguresExtension) && (!isSearched || has(work.FoldsExtension)), err
}

func (b *block) make(group tensor.Group) (unit job.Unit, err error) {
	if err := b.open(group); err != nil {
		return unit, err
	}
	defer b.release()
	if err := b.loadParams(); err != nil {
		return unit, err
	}
	if b.attempt, err = convert.NewAttempt(b.ctx, b.Job, b.task); err != nil {
		return unit, err
	}
	defer b.attempt.Close()
	for _, step := range []func() error{b.quantize, b.tune, b.write} {
		if err := step(); err != nil {
			return unit, err
		}
	}
	return b.attempt.Finish(b.ctx, b.verify)
}

func (b *block) open(group tensor.Group) (err error) {
	b.group, b.dev = group, group[0]
	if b.model, err = openSource(group, b.Job); err != nil {
		return err
	}
	planned, on := b.Plan.Calibration, b.Plan.Encoding.StagesOn()
	b.stages = round.Stages{
		Scales:   slices.Contains(on, job.StageScales),
		Range:    slices.Contains(on, job.StageRange),
		Feedback: slices.Contains(on, job.StageFeedback),
	}
	b.shift = round.EstimateShift(planned.Windows, b.model.Vocabulary)
	b.layer = b.task.Index - planned.FirstUnit
	b.mappings = b.model.Mappings(b.layer)
	b.placement = newPlacement(b.model.Spec, b.mappings, len(group))
	b.model, b.freeWeights = b.model.KeepBlock(b.layer, b.reservedBytes())
	b.sourcePass = b.newPass("source", b.withSourceBlock, planned.FirstUnit)
	if b.task.Previous == nil {
		b.sourcePass.Patience = b.patience
	}
	// A quantized block can run only once its unit is finished, so the next unit runs it.
	b.outputPass = b.newPass("output", b.withFinishedBlock, planned.FirstUnit+1)
	return nil
}

// driverBytes allows for what a GPU's driver, cuBLAS and the gaps in its memory pool take.
const driverBytes = 1 << 30

// reservedBytes is what the block's work needs of each GPU. The source's weights can stay in the rest.
func (b *block) reservedBytes() int64 {
	tokens := 0
	if batches := batchesOf(b.Plan.Calibration.Windows); len(batches) > 0 {
		tokens = len(batches[0]) * len(batches[0][0])
	}
	return driverBytes + b.placement.memory(b.mappings, tokens, b.batchesAtOnce(), b.hasGradients())
}

// The phases of a block's work.
const (
	gatheringPhase = iota
	roundingPhase
	tuningPhase
)

// progressOf gives a phase its share of the block's progress. Tuning takes longer than the others together.
func (b *block) progressOf(phase int) stream.Progress {
	switch {
	case !b.isTuned():
		return b.Progress.Part(phase, 2)
	case phase == tuningPhase:
		return b.Progress.Part(1, 2)
	}
	return b.Progress.Part(phase, 4)
}
