package workflows

import (
	"encoding/json"
	"slices"

	"go.temporal.io/sdk/workflow"

	"github.com/requant-project/requant/job"
)

// Search is how far a conversion with a target for its KL or its size has got.
type Search struct {
	// Baseline is the finished draft with one format throughout, and nil until there is one.
	Baseline *job.Draft `json:"baseline,omitempty"`
	Point    int        `json:"point"`
	// OutOfReach and Note are those of the latest job.Choice.
	OutOfReach bool   `json:"out_of_reach,omitempty"`
	Note       string `json:"note,omitempty"`
}

// hasUnsearchedBaseline reports whether the finished units are a baseline that the search has yet to measure.
func (c *conversion) hasUnsearchedBaseline() bool {
	return c.task.Request.Searches() && c.Search.Baseline == nil && !slices.ContainsFunc(c.Units, isFaulty)
}

// choose replaces the plan with the search's next choice. missed is nil for the first.
func (c *conversion) choose(ctx workflow.Context, missed *job.Miss) error {
	if missed == nil {
		c.Search.Baseline = new(c.wholeDraft())
	}
	c.phase = job.PhaseSearch
	baseline := c.Search.Baseline
	var choice job.Choice
	task := job.SearchTask{Baseline: *baseline, Missed: missed}
	if err := c.Placement.call(ctx, activityOptions(), job.ActivitySearch, task, &choice); err != nil {
		return err
	}
	c.Search = Search{Baseline: baseline, Point: choice.Point, OutOfReach: choice.OutOfReach, Note: choice.Note}
	c.Planned.Digest, c.Planned.Stages, c.Planned.Summary = choice.Digest, choice.Stages, choice.Summary
	c.Planned.NeedsAssembly = choice.NeedsAssembly
	c.Planned.Summary.Estimate(c.Planned.Checks, *c.Placement.device())
	c.Files, c.Units, c.states = baseline.Files, baseline.Units, nil
	if choice.Point == 0 {
		return nil
	}
	c.Files, c.Units = "", nil
	return call(ctx, job.ActivityCopyFiles, c.draft(), &c.Files)
}

// missOf returns nil unless a forward pass found a mean KL above the target.
func (c *conversion) missOf(forward job.Finding) *job.Miss {
	var figures struct {
		KLMean float64 `json:"kl_mean"`
	}
	target := c.task.Request.TargetKL
	if target == nil || json.Unmarshal(forward.Figures, &figures) != nil || figures.KLMean <= *target {
		return nil
	}
	return &job.Miss{Point: c.Search.Point, KL: figures.KLMean}
}
