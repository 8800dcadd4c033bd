package validate

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/pipeline/validate/gradient"
	"github.com/requant-project/requant/tensor"
)

// Runner does the checks that run a source and a candidate.
type Runner struct {
	Source, Candidate *codec.Model
	Checks            job.Checks
	// Devices share the forward pass. The gradient check takes only the first.
	Devices  tensor.Group
	Progress stream.Progress
}

// open opens both models and reads the text. If they cannot be run, the finding is skipped or has a fault.
func (r Runner) open(ctx context.Context) (pair [2]*model.Stored, e Evaluation, finding job.Finding, err error) {
	for _, dev := range r.Devices {
		dev.SetPrecision(tensor.Fast)
	}
	pair, openErr := model.OpenPair(r.Devices[0], r.Source, r.Candidate)
	specOf := func() (*model.Spec, error) {
		if pair[forward.Source] == nil {
			return nil, openErr
		}
		return pair[forward.Source].Spec, nil
	}
	if e, err = NewEvaluation(ctx, r.Source, specOf, r.Checks); e.Skipped != "" || err != nil {
		return pair, e, job.Finding{Skipped: e.Skipped}, err
	}
	var reason string
	switch candidate := pair[forward.Candidate]; {
	case r.Candidate.Checkpoint.Config == nil:
		reason = "there is no config.json"
	case candidate == nil:
		reason = strings.ReplaceAll(errors.Unwrap(openErr).Error(), r.Candidate.Checkpoint.Dir+"/", "")
	case candidate.Headless && !e.Spec.Headless:
		reason = "it has no " + e.Spec.HeadName
	default:
		return pair, e, finding, openErr
	}
	return pair, e, job.Finding{Fault: "the candidate cannot be run: " + reason}, nil
}

// Forward runs source and candidate side by side.
func (r Runner) Forward(ctx context.Context) (job.Finding, error) {
	pair, e, finding, err := r.open(ctx)
	if finding.Skipped != "" || finding.Fault != "" || err != nil {
		return finding, err
	}
	pair[forward.Source], finding.Device = pair[forward.Source].On(r.Devices...), r.Devices.Name()
	if e.Spec.Headless {
		finding.Skipped = NoLogits
		states, err := forward.CompareHidden(ctx, pair, e.Windows, r.Progress)
		if err == nil {
			finding.Notes = slices.Concat(e.Notes, overflowNotes(states.F16Peak))
		}
		return withFigures(finding, states, err)
	}
	figures, err := forward.Compare(ctx, pair, e.Windows, r.Progress)
	if err == nil {
		chance := nearChanceNotes(figures.PerplexitySource, e.Spec.Vocabulary)
		finding.Notes = slices.Concat(e.Notes, overflowNotes(figures.F16Peak), chance)
	}
	return withFigures(finding, figures, err)
}

// withFigures completes a finding with the outcome of its check. A model that computes NaN is a fault, not an error.
func withFigures(finding job.Finding, figures any, err error) (job.Finding, error) {
	if nonFinite, found := errors.AsType[*forward.NonFiniteError](err); found {
		return job.Finding{Fault: nonFinite.Error(), Device: finding.Device}, nil
	}
	if err == nil {
		finding.Figures, err = json.Marshal(figures)
	}
	return finding, err
}

// Gradient checks that the candidate can be trained through.
func (r Runner) Gradient(ctx context.Context) (job.Finding, error) {
	pair, e, finding, err := r.open(ctx)
	if finding.Skipped != "" || finding.Fault != "" || err != nil {
		return finding, err
	}
	const seed = 1 // fixes the check's random direction, so that a verdict can be reproduced
	figures, err := gradient.Check(ctx, pair, e.Windows[0], seed, r.Progress)
	return withFigures(finding, figures, err)
}
