// Package prepare turns a request into a complete plan: the formats of the tensors, the tokens that
// calibration and a search will read, and what all of it will cost.
package prepare

import (
	"cmp"
	"context"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/search"
	sources "github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// Preparer makes plans. It reads calibration and validation text only under its Roots.
type Preparer struct {
	Roots *storage.Roots
	// Offline downloads no data set and reads no weights. The plan can then be shown, but not run.
	Offline  bool
	Progress stream.Progress
	// Work is the conversion's work folder, or nil if there is none yet.
	Work *work.Folder
}

// Conversion plans a normalized request, whose source is open.
func (p Preparer) Conversion(
	ctx context.Context, source *codec.Model, location job.Location, request job.Convert,
) (*plan.Plan, job.Prepared, error) {
	searchWindows := request.Samples
	if len(request.StagesOn()) == 0 { // the calibration text is then the search's alone
		searchWindows, request.CalibrationSamples = cmp.Or(request.CalibrationSamples, searchWindows), 0
	}
	planned, err := plan.New(source, location, request.Encoding)
	if err != nil {
		return nil, job.Prepared{}, err
	}
	if err := planned.AddFiles(ctx, source, request.FileChoice); err != nil {
		return nil, job.Prepared{}, err
	}
	eval, err := p.evaluation(ctx, source, planned.Spec, request.Checks)
	if err != nil {
		return nil, job.Prepared{}, err
	}
	checks := eval.Costs()
	if note := sources.HubNote(request.Calibration, p.Roots); note != "" && p.Offline {
		planned.Overview.Notes = append(planned.Overview.Notes, note)
	}
	calibrating := calibrate.Preparation{
		Plan: planned, Source: source, SeqLen: request.SeqLen,
		Roots: p.Roots, Offline: p.Offline, Progress: p.Progress, Work: p.Work,
	}
	if err := calibrating.Prepare(ctx, &checks); err != nil {
		return nil, checks, err
	}
	if !p.Offline {
		if err := planned.AddFingerprint(ctx, source.Checkpoint); err != nil {
			return nil, checks, err
		}
	}
	err = search.Prepare(ctx, calibrating, eval, searchWindows, &checks)
	return planned, checks, err
}

// Checks says which checks will run on a source, and what they cost.
func (p Preparer) Checks(ctx context.Context, source *codec.Model, checks job.Checks) (job.Prepared, error) {
	eval, err := p.evaluation(ctx, source, func() (*model.Spec, error) { return model.SpecOf(source) }, checks)
	if err != nil {
		return job.Prepared{}, err
	}
	return eval.Costs(), nil
}

func (p Preparer) evaluation(
	ctx context.Context, source *codec.Model, specOf func() (*model.Spec, error), checks job.Checks,
) (eval validate.Evaluation, err error) {
	if err = p.AllowText(checks); err == nil {
		eval, err = validate.NewEvaluation(ctx, source, specOf, checks)
	}
	return eval, sources.ExplainMissing(checks.Text, err, p.Roots)
}

// AllowText refuses validation text with any part outside the roots.
func (p Preparer) AllowText(checks job.Checks) error {
	if checks.Text == "" {
		return nil
	}
	return p.Roots.AllowTree(checks.Text)
}
