// Package search finds the fewest bytes to keep dense that bring a quantized output's mean KL under a target.
//
// It starts from the baseline, the finished output in which nothing is kept dense. One backward pass through
// the source estimates what each module's rounding costs, which ranks the modules. Forward passes with the
// first few of them dense then measure some points of the curve of size against KL, and one is chosen.
// A choice misses if the gate, which reads other text, finds its KL above the target. The search then chooses again.
//
// Each pass saves its states after every block, so a search that is run again computes only what is new.
package search

import (
	"context"
	"fmt"
	"slices"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/target"
	"github.com/requant-project/requant/tensor"
)

// Choose picks a point, saves its plan, and copies the calibrated blocks that this plan shares with earlier ones.
// j is the job of the task's baseline.
func Choose(
	ctx context.Context, j *work.Job, task job.SearchTask, dev *tensor.Device, progress stream.Progress,
) (choice job.Choice, err error) {
	if j.Plan.Search == nil || j.Plan.Search.Found != nil || len(task.Baseline.Units) != len(j.Plan.Units) {
		return choice, job.Refuse("the job's state is not that of a finished baseline with a target")
	}
	m, err := newMeter(ctx, j, task.Baseline, dev, progress)
	if err != nil {
		return choice, err
	}
	defer m.baseline.Close()
	misses, err := m.recordMiss(task.Missed)
	if err != nil {
		return choice, err
	}
	costs, err := m.roundingCosts()
	if err != nil {
		return choice, err
	}
	c := newCurve(m.modules, costs, target.CanMixExperts(j.Plan.Encoding), m.divergence)
	isInvalid := func(miss job.Miss) bool { return miss.Point < 0 || miss.Point > c.last() || !(miss.KL > 0) }
	if slices.ContainsFunc(misses, isInvalid) {
		return choice, job.Refuse("the job's state names a miss that is not on its curve")
	}
	point, err := c.choose(*j.Plan.Encoding.TargetKL, misses)
	if err != nil {
		return choice, err
	}
	revised, err := revise(ctx, j, c, point, misses)
	if err != nil {
		return choice, err
	}
	choice = job.Choice{
		Point: max(point, 0), OutOfReach: point == outOfReach, Stages: revised.Stages(), Summary: revised.Overview,
		NeedsAssembly: revised.NeedsAssembly(), Note: announce(revised.Search.Found, misses),
	}
	choice.Digest, err = j.SavePlan(ctx, revised)
	return choice, err
}

// recordMiss adds a miss to those of earlier choices, so that a rerun does not try their points again.
func (m *meter) recordMiss(missed *job.Miss) ([]job.Miss, error) {
	var misses []job.Miss
	path := storage.Join(m.folder, "misses-"+m.Plan.Search.ChoicesKey+".json")
	if _, err := work.ReadJSON(m.ctx, m.Store, path, &misses); err != nil {
		return nil, err
	}
	if missed == nil || len(misses) > 0 && misses[len(misses)-1].Point >= missed.Point {
		return misses, nil
	}
	misses = append(misses, *missed)
	return misses, work.WriteJSON(m.ctx, m.Store, path, misses)
}

// eightBitShare is the dense share beyond which 16-bit weights and 4-bit ones average more than 8 bits.
const eightBitShare = 1.0 / 3

// revise returns the plan for a point. It takes over what it can of the baseline and of the
// last point that missed, and deletes the rest of that one.
func revise(ctx context.Context, j *work.Job, c *curve, point int, misses []job.Miss) (*plan.Plan, error) {
	revised, err := j.Plan.Revise(j.Source, c.ranked[:max(point, 0)])
	if err != nil {
		return nil, err
	}
	revised.Search.Found = describe(j.Plan, c, point, misses)
	if chosen := revised.Search.Found.Point(); chosen != nil && chosen.DenseShare > eightBitShare {
		revised.Overview.Notes = append(revised.Overview.Notes, fmt.Sprintf(
			"The target keeps %.0f%% of the weights dense, so %s would be smaller.",
			100*chosen.DenseShare, target.EightBitFlag))
	}
	if len(misses) > 0 && misses[len(misses)-1].Point > 0 {
		missed, err := j.Plan.Revise(j.Source, c.ranked[:misses[len(misses)-1].Point])
		if err != nil {
			return nil, err
		}
		if err := inherit(ctx, j.Folder, revised, missed, j.Store.Move); err != nil {
			return nil, err
		}
		if err := j.Store.RemoveAll(ctx, j.Folder.Units(missed.Key()).Path); err != nil {
			return nil, err
		}
	}
	return revised, inherit(ctx, j.Folder, revised, j.Plan, copier(j.Units.Store))
}

func describe(baseline *plan.Plan, c *curve, point int, misses []job.Miss) *report.Search {
	windows := baseline.Search.Windows
	found := &report.Search{
		TargetKL: *baseline.Encoding.TargetKL, Tokens: len(windows) * len(windows[0]), Dense: []string{},
	}
	next := report.CurvePoint{Bytes: baseline.Overview.OutputBytes}
	var parameters int64
	for i := range c.last() + 1 {
		if i > 0 {
			module := c.ranked[i-1]
			parameters += module.Parameters
			next.Module = module.Name
			next.Bytes += module.Bytes
			next.DenseShare = float64(parameters) / float64(c.parameters)
		}
		_, next.Measured = c.measured[i]
		next.KL = c.kl(i)
		found.Curve = append(found.Curve, next)
	}
	for _, miss := range misses {
		found.Curve[miss.Point].MissedKL = miss.KL
	}
	if point != outOfReach {
		found.Chosen = &point
		for _, module := range c.ranked[:point] {
			found.Dense = append(found.Dense, module.Patterns()...)
		}
	}
	return found
}

func announce(found *report.Search, misses []job.Miss) (note string) {
	if len(misses) > 0 {
		miss := misses[len(misses)-1]
		note = fmt.Sprintf("With %.1f%% of the weights dense, the mean KL on the validation text is %.4g, "+
			"above the target. ", 100*found.Curve[miss.Point].DenseShare, miss.KL)
	}
	point := found.Point()
	if point == nil {
		return note + "The target is out of reach."
	}
	return note + fmt.Sprintf("Keeping %.1f%% of the weights dense, for a mean KL of %.4g on the search text.",
		100*point.DenseShare, point.KL)
}
