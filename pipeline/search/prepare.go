package search

import (
	"context"
	"fmt"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/tensor"
)

// maxTokens bounds the search text, whose hidden states are held whole. A longer window goes alone.
const maxTokens = 1 << 14

// Prepare completes a plan that has a target KL, after calibration has. It puts up to count windows of search text
// in the plan, and adds what the search costs to its overview and to checks.
func Prepare(
	ctx context.Context, p calibrate.Preparation, eval validate.Evaluation, count int, checks *job.Prepared,
) error {
	switch {
	case p.Plan.Encoding.TargetKL == nil:
		return nil
	case eval.Skipped != "":
		return job.Refuse("--target-kl needs a forward pass, but %s", eval.Skipped)
	case eval.Spec.Headless:
		return job.Refuse("--target-kl cannot apply: %s", validate.NoLogits)
	}
	count = max(1, min(count, maxTokens/p.SeqLen))
	name, calibrated := p.Plan.Encoding.Calibration, p.Plan.Encoding.CalibrationSamples
	var windows [][]int32
	if _, onHub := source.OnHub(name); !onHub || !p.Offline {
		// The search takes the windows that follow those of calibration, or else the last that there are.
		all, _, err := p.Read(ctx, eval.Spec, calibrated+count)
		if err != nil {
			return err
		}
		windows = all[max(0, len(all)-count):]
		if fresh := max(0, len(all)-calibrated); fresh < count && name != "" {
			p.Plan.Overview.Notes = append(p.Plan.Overview.Notes, fmt.Sprintf(
				"The calibration data has only %d of the %d windows that the search wants for itself, "+
					"so the gate is more likely to find a miss.", fresh, count))
		}
	}
	p.Plan.AddSearch(windows, eval.Windows)
	addCosts(p, eval.Spec, count*p.SeqLen, checks)
	return nil
}

// addCosts counts the disk for the largest output that the search may choose, beside the baseline.
func addCosts(p calibrate.Preparation, spec *model.Spec, tokens int, checks *job.Prepared) {
	overview := &p.Plan.Overview
	var all int64
	for _, module := range p.Plan.Modules(p.Plan.View(p.Source), spec) {
		all += module.Bytes
	}
	overview.LargestOutputBytes = overview.OutputBytes + all/2
	// The source's hidden states are saved at every depth, and those of the other passes at a few.
	states := int64(tokens) * int64(spec.StateWidth()*tensor.F32.Size())
	overview.DiskBytes += overview.LargestOutputBytes + int64(spec.Layers+3)*states
	if p.Plan.Calibration != nil {
		overview.DiskBytes += overview.LargestOutputBytes // the chosen blocks are assembled into shards
		checks.Flops *= 1.5                               // some blocks are calibrated again
	}
	checks.Flops += expectedCost * float64(tokens) * spec.FlopsPerToken(p.SeqLen)
	// The backward pass holds a batch's tape and a few states, or else the head and a few slices of logits.
	tape := 2 * int64(max(p.SeqLen, min(tokens, batchTokens(spec)))) * spec.ActivationElements()
	head := int64(spec.Vocabulary)*int64(spec.Hidden)/2 + 8*int64(min(logitsAtOnce, tokens*spec.Vocabulary))
	checks.MemoryBytes = max(checks.MemoryBytes, 4*max(spec.HeldElements()+tape, head)+5*states)
}
