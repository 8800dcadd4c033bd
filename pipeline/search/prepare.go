package search

import (
	"context"
	"fmt"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// maxTokens bounds the search text, whose hidden states are held whole. A longer window goes alone.
const maxTokens = 1 << 14

// Preparation completes the plan of a conversion, if that has a target. It follows that of calibration.
type Preparation struct {
	Plan   *plan.Plan
	Source *codec.Model
	Checks job.Checks
	// Windows is how many the search should read.
	Windows int
	Roots   *storage.Roots
	// Offline leaves a Hub data set where it is. The plan is then only for show.
	Offline  bool
	Progress stream.Progress
}

// Prepare puts the search text in the plan, and adds what the search costs to its overview and to checks.
func (p Preparation) Prepare(ctx context.Context, checks *job.Prepared) error {
	if p.Plan.Encoding.TargetKL == nil {
		return nil
	}
	eval, skipped, err := validate.NewEvaluation(ctx, p.Source, p.Checks)
	if err != nil {
		return err
	}
	if eval == nil {
		return job.Refuse("--target-kl needs a forward pass, but %s", skipped)
	}
	if eval.Spec.Headless {
		return job.Refuse("--target-kl cannot apply: %s", validate.NoLogits)
	}
	count := max(1, min(p.Windows, maxTokens/p.Checks.SeqLen))
	var windows [][]int32
	if _, onHub := source.OnHub(p.Plan.Encoding.Calibration); !onHub || !p.Offline {
		if windows, err = p.read(ctx, eval.Spec, count); err != nil {
			return err
		}
	}
	p.Plan.AddSearch(windows, eval.Windows)
	p.addCosts(eval.Spec, count*p.Checks.SeqLen, checks)
	return nil
}

// read takes the windows that follow those of calibration, or the last that there are.
func (p Preparation) read(ctx context.Context, spec *model.Spec, count int) ([][]int32, error) {
	name, calibrated := p.Plan.Encoding.Calibration, p.Plan.Encoding.CalibrationSamples
	data := calibrate.Preparation{Plan: p.Plan, Source: p.Source, SeqLen: p.Checks.SeqLen, Roots: p.Roots, Progress: p.Progress}
	all, _, err := data.Read(ctx, spec, calibrated+count)
	if err != nil {
		return nil, err
	}
	windows := all[max(0, len(all)-count):]
	if fresh := max(0, len(all)-calibrated); fresh < count && name != "" {
		p.Plan.Overview.Notes = append(p.Plan.Overview.Notes, fmt.Sprintf(
			"The calibration data has only %d of the %d windows that the search wants for itself, "+
				"so the gate is more likely to find a miss.", fresh, count))
	}
	return windows, nil
}

// addCosts counts the disk for the largest output that the search may choose, beside the baseline.
func (p Preparation) addCosts(spec *model.Spec, tokens int, checks *job.Prepared) {
	overview := &p.Plan.Overview
	var all int64
	for _, module := range p.Plan.Modules(p.Plan.View(p.Source), spec) {
		all += module.Bytes
	}
	overview.LargestOutputBytes = overview.OutputBytes + all/2
	// The source's hidden states are saved at every depth, and those of the other passes at a few.
	states := int64(tokens) * int64(spec.Hidden*tensor.F32.Size())
	overview.DiskBytes += overview.LargestOutputBytes + int64(spec.Layers+3)*states
	if p.Plan.Calibration != nil {
		overview.DiskBytes += overview.LargestOutputBytes // the chosen blocks are assembled into shards
		checks.Flops *= 1.5                               // some blocks are calibrated again
	}
	checks.Flops += expectedCost * float64(tokens) * spec.FlopsPerToken(p.Checks.SeqLen)
	// The backward pass holds a batch's tape and a few states, or else the head and a few slices of logits.
	tape := 2 * int64(max(p.Checks.SeqLen, min(tokens, batchTokens(spec)))) * spec.ActivationElements()
	head := int64(spec.Vocabulary)*int64(spec.Hidden)/2 + 8*int64(min(logitsAtOnce, tokens*spec.Vocabulary))
	checks.MemoryBytes = max(checks.MemoryBytes, 4*max(spec.HeldElements()+tape, head)+5*states)
}
