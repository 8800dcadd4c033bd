package search

import (
	"context"
	"fmt"
	"math"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/fisher"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/tensor"
)

// maxTokens bounds the search text, whose hidden states are held whole. A longer window goes alone.
const maxTokens = 1 << 14

// Prepare completes a plan that has a target, after calibration has. It puts up to count windows of search text
// in the plan, and adds what the search costs to its overview and to checks.
func Prepare(
	ctx context.Context, p calibrate.Preparation, eval validate.Evaluation, count int, checks *job.Prepared,
) error {
	switch encoding := p.Plan.Encoding; {
	case !encoding.Searches():
		return nil
	case eval.Skipped != "":
		return job.Refuse("%s needs a forward pass, but %s", encoding.TargetFlag(), eval.Skipped)
	case eval.Spec.Headless:
		return job.Refuse("%s cannot apply: %s", encoding.TargetFlag(), validate.NoLogits)
	}
	if room := roomOf(p.Plan, p.Plan.View(p.Source)); room < 0 {
		return job.Refuse("--target-size is %d bytes, and the smallest output of these options takes %d",
			p.Plan.Encoding.TargetSize, int64(p.Plan.Encoding.TargetSize)-room)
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

// roomOf returns the bytes that upgrades may add to a baseline. source is in its View.
func roomOf(baseline *plan.Plan, source *codec.Model) int64 {
	if baseline.Encoding.TargetSize == 0 {
		return math.MaxInt64
	}
	return int64(baseline.Encoding.TargetSize) - baseline.Overview.OutputBytes - baseline.HeaderBytes(source)
}

// addCosts counts the disk for the largest output that the search may choose, beside the baseline.
func addCosts(p calibrate.Preparation, spec *model.Spec, tokens int, checks *job.Prepared) {
	overview := &p.Plan.Overview
	source := p.Plan.View(p.Source)
	var most int64 // with half of the weights dense, and the others in their most precise variant
	for _, module := range p.Plan.Modules(source, spec) {
		for _, price := range module.Prices[max(0, len(module.Prices)-2):] {
			most += price.Bytes / 2
		}
	}
	overview.LargestOutputBytes = overview.OutputBytes + min(most, roomOf(p.Plan, source))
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
	head := int64(spec.Vocabulary)*int64(spec.Hidden)/2 + 8*int64(min(fisher.LogitsAtOnce, tokens*spec.Vocabulary))
	checks.MemoryBytes = max(checks.MemoryBytes, 4*max(spec.HeldElements()+tape, head)+5*states)
}
