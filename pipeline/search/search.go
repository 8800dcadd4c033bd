// Package search gives the most sensitive modules of a quantized output more bits, to meet a target for its mean KL
// or to fill one for its size.
//
// It starts from the baseline, the finished output with one format throughout. One backward pass through the source
// estimates what each format costs in each module, which ranks the steps to more precise ones. A size takes the
// steps that fit. For a KL, forward passes measure some points of the curve of size against KL, and one is chosen.
// A choice misses if the gate, which reads other text, finds its KL above the target. The search then chooses again.
//
// Each pass saves its states after every block, so a search that is run again computes only what is new.
package search

import (
	"cmp"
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
	if m.costs, err = m.measureCosts(); err != nil {
		return choice, err
	}
	limit := limits{bytes: roomOf(j.Plan, j.Source), withExperts: target.CanMixExperts(j.Plan.Encoding)}
	c := newCurve(rank(m.modules, m.costs, limit), m.divergence)
	isInvalid := func(miss job.Miss) bool { return miss.Point < 0 || miss.Point > c.last() || !(miss.KL > 0) }
	if slices.ContainsFunc(misses, isInvalid) {
		return choice, job.Refuse("the job's state names a miss that is not on its curve")
	}
	point := c.last()
	if targetKL := j.Plan.Encoding.TargetKL; targetKL != nil {
		point, err = c.choose(*targetKL, misses)
	} else {
		err = c.probeEnds()
	}
	if err != nil {
		return choice, err
	}
	revised, err := revise(ctx, j, c, describe(j.Plan, m.modules, c, point, misses), misses)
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

// revise returns the plan for the chosen point. It takes over what it can of the baseline and of the
// last point that missed, and deletes the rest of that one.
func revise(ctx context.Context, j *work.Job, c *curve, found *report.Search, misses []job.Miss) (*plan.Plan, error) {
	revised, err := j.Plan.Revise(j.Source, c.upgrades(*cmp.Or(found.Chosen, new(outOfReach))))
	if err != nil {
		return nil, err
	}
	revised.Search.Found = found
	if chosen := found.Point(); chosen != nil && chosen.DenseShare > eightBitShare {
		revised.Overview.Notes = append(revised.Overview.Notes, fmt.Sprintf(
			"The target keeps %.0f%% of the weights dense, so %s would be smaller.",
			100*chosen.DenseShare, target.EightBitFlag))
	}
	if len(misses) > 0 && misses[len(misses)-1].Point > 0 {
		missed, err := j.Plan.Revise(j.Source, c.upgrades(misses[len(misses)-1].Point))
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
