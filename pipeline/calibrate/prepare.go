package calibrate

import (
	"context"
	"errors"
	"fmt"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/corpus"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/target"
)

// maxBlocksInFlight is how many untuned blocks may run at once, if the disk has room for their hidden states.
const maxBlocksInFlight = 16

// Preparation completes the plan of a conversion, if that is calibrated.
type Preparation struct {
	Plan   *plan.Plan
	Source *codec.Model
	SeqLen int
	Roots  *storage.Roots
	// Offline leaves a Hub data set where it is, and assumes that it is long enough. The plan is then only for show.
	Offline  bool
	Progress stream.Progress
	// Work, unless nil, may hold blocks to go on from.
	Work *work.Folder
}

// Prepare puts the calibration tokens in the plan, and adds what calibrating costs to its overview and to checks.
func (p Preparation) Prepare(ctx context.Context, checks *job.Prepared) error {
	planned, encoding := p.Plan.Calibration, p.Plan.Encoding
	if planned == nil {
		return nil
	}
	spec, err := p.Plan.Spec()
	if err != nil {
		return err
	}
	count, length := encoding.CalibrationSamples, p.SeqLen
	if _, onHub := source.OnHub(encoding.Calibration); count > 0 && (!onHub || !p.Offline) {
		if planned.Windows, planned.Notes, err = p.Read(ctx, spec, count); err != nil {
			return err
		}
		count, length = len(planned.Windows), len(planned.Windows[0])
	}
	if note := fewTokensNote(count*length, widestInput(spec)); note != "" {
		planned.Notes = append(planned.Notes, note)
	}
	usesGradients := encoding.UsesGradients() && count*length >= round.MinTokens
	if isEarlier, err := p.holdsEarlierBlocks(ctx); err != nil {
		return err
	} else if isEarlier && (usesGradients || encoding.Fast) {
		usesGradients, p.Plan.Encoding.Fast = false, false
		planned.Notes = append(planned.Notes, "An earlier requant began this job without a backward pass, "+
			"so it is finished as --fast would. Another run will give a closer model.")
	}
	overview := &p.Plan.Overview
	overview.Notes = append(overview.Notes, planned.Notes...)
	space := newDisk(spec, count, length, p.Plan.Units[planned.FirstUnit:])
	backwardBatches, blocksInFlight := 0, maxBlocksInFlight
	if usesGradients {
		backwardBatches = wantedBackwardBatches(batchCount(count, length))
	}
	if encoding.Tune > 0 {
		blocksInFlight = 1
	}
	space.fit(planned, max(overview.SourceBytes, smallestRoom), backwardBatches, blocksInFlight)
	withGradients := backwardTokens(planned.BackwardBatches, count, length)
	planned.Windows = spreadFirst(planned.Windows, withGradients/length)
	overview.DiskBytes += max(0, space.most(planned)-planned.AssemblyBytes) // those files are gone before assembly
	var largest int64
	for _, unit := range p.Plan.Units[planned.FirstUnit:] {
		largest = max(largest, unit.Bytes)
	}
	checks.Flops += flops(spec, count*length, length) + backwardFlops(spec, withGradients, length)
	checks.MemoryBytes = max(checks.MemoryBytes, largest+Memory(spec, count, length, withGradients > 0))
	if encoding.Tune == 0 {
		return nil
	}
	if count < job.MinTuneSamples {
		return job.Refuse("the calibration data fills only one window of %d tokens, "+
			"and --tune needs a second to hold out: give it more, or lower --seq-len", length)
	}
	overview.DiskBytes += 2*space.states + largest
	checks.Flops += tuningFlops(spec, count*length, length, encoding.Tune)
	checks.MemoryBytes = max(checks.MemoryBytes, largest+tuningMemory(spec, count, length))
	return nil
}

// holdsEarlierBlocks reports whether a work folder of version 1 or 2 has finished a block of this job. Such a plan
// has neither a backward pass nor --fast.
func (p Preparation) holdsEarlierBlocks(ctx context.Context) (bool, error) {
	if p.Work == nil {
		return false, nil
	}
	earlier := *p.Plan
	earlier.Encoding.Fast = false
	_, found, err := p.Work.Units(earlier.Key()).Recorded(ctx, earlier.Calibration.FirstUnit)
	return found, err
}

// fewTokensNote warns of too little data for the widest layer. It returns "" if there is enough.
func fewTokensNote(tokens, widest int) string {
	enough := max(2*widest, round.MinTokens)
	switch {
	case tokens == 0 || tokens >= enough:
		return ""
	case tokens < round.MinTokens:
		return fmt.Sprintf("%d calibration tokens are too few to use: the weights are rounded without calibration. "+
			"Give it at least %d.", tokens, enough)
	}
	return fmt.Sprintf("%d calibration tokens are too few for layers of %d inputs: the result may be little better "+
		"than rounding without calibration. Give it at least %d.", tokens, widest, enough)
}

// Read returns the first count windows of the calibration data, or all that it has, and notes on any shortfall.
func (p Preparation) Read(ctx context.Context, spec *model.Spec, count int) ([][]int32, []string, error) {
	name := p.Plan.Encoding.Calibration
	if _, onHub := source.OnHub(name); name != "" && !onHub {
		if err := p.Roots.AllowTree(name); err != nil {
			return nil, nil, err
		}
	}
	windows, notes, err := corpus.Calibration(ctx, corpus.Request{
		Name: name, ModelDir: p.Source.Checkpoint.Dir, Vocabulary: spec.Vocabulary,
		Count: count, Length: p.SeqLen, Progress: p.Progress,
	})
	if errors.Is(err, tokenizer.ErrNone) || errors.Is(err, tokenizer.ErrUnsupported) {
		return nil, nil, job.Refuse("cannot tokenize the calibration text for %s: %v. "+
			"Give --calibration a file of input_ids; or %s", p.Plan.Source.Name, err,
			target.UncalibratedAdvice(p.Plan.Encoding))
	}
	if err != nil {
		return nil, nil, source.ExplainMissing(name, err, p.Roots)
	}
	for i, note := range notes {
		notes[i] = "For calibration, " + note + "."
	}
	return windows, notes, spec.CheckTokens(windows...)
}
