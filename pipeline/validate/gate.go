package validate

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/internal/build"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/loading"
	"github.com/requant-project/requant/pipeline/validate/generation"
)

// defaultLimits returns the thresholds for a candidate's format. They are loose enough for the
// smallest models, which lose the most; the read-back is what catches a fault in one weight.
func defaultLimits(candidate *codec.Model) report.Limits {
	bits := 16
	for _, weight := range candidate.Weights() {
		if weight.IsPacked() {
			bits = min(bits, weight.CodeBits())
		}
	}
	switch {
	case bits < 8:
		return report.Limits{KL: 1, LayerError: 0.9}
	case bits < 16:
		return report.Limits{KL: 0.1, LayerError: 0.5}
	}
	return report.Limits{KL: 0.02, LayerError: 0.2}
}

// Judge turns the findings of a trial into a report with a verdict. The caller names the two sides.
func Judge(source, candidate *codec.Model, trial job.Trial) (*report.Report, error) {
	r := &report.Report{
		Version: report.Version, Requant: build.Version(), Run: trial.Run, Device: trial.Forward.Device,
		Failures: []string{}, Notes: slices.Concat(trial.Weights.Notes, trial.Forward.Notes, trial.Gradient.Notes),
	}
	if _, err := take(r, trial.Weights, &r.Weights); err != nil {
		return nil, err
	}
	var err error
	if r.ForwardSkipped, err = take(r, trial.Forward, &r.Forward); err != nil {
		return nil, err
	}
	if r.GradientCheckSkipped, err = take(r, trial.Gradient, &r.GradientCheck); err != nil {
		return nil, err
	}
	r.Source = source.Summary("")
	r.Notes = append(r.Notes, model.DepthNotes(source)...)
	if candidate != nil {
		r.Candidate, r.Limits = candidate.Summary(""), defaultLimits(candidate)
		fault, err := configFault(source.Checkpoint.Config, candidate.Checkpoint.Config, trial.Draft != nil)
		if err != nil {
			return nil, err
		}
		if fault = cmp.Or(fault, untruthfulConfig(candidate)); fault != "" {
			r.Failures = append(r.Failures, fault)
		}
		loaded, err := loading.Check(source, candidate, trial.Draft != nil)
		if err != nil {
			return nil, err
		}
		r.Failures, r.Notes = append(r.Failures, loaded.Faults...), append(r.Notes, loaded.Notes...)
		r.NotLoadedBy = loaded.NotLoadedBy
	}
	if trial.Checks.MaxKL != nil {
		r.Limits.KL = *trial.Checks.MaxKL
	}
	r.Failures = append(r.Failures, failures(r)...)
	r.Passed = len(r.Failures) == 0
	r.SetVerified()
	if r.Notes == nil {
		r.Notes = []string{}
	}
	return r, nil
}

// JudgePair is Judge for a candidate whose side files are not known to be copies of the source's.
func JudgePair(ctx context.Context, source, candidate *codec.Model, trial job.Trial) (*report.Report, error) {
	r, err := Judge(source, candidate, trial)
	if err != nil {
		return nil, err
	}
	faults, err := generation.Faults(ctx, source.Checkpoint, candidate.Checkpoint)
	if err != nil {
		return nil, err
	}
	r.Failures = append(r.Failures, faults...)
	r.Passed = len(r.Failures) == 0
	return r, nil
}

// take copies a finding into a report, and returns the reason if it has no figures.
func take(r *report.Report, finding job.Finding, figures any) (skipped string, err error) {
	switch {
	case finding.Fault != "":
		r.Failures = append(r.Failures, finding.Fault)
		return finding.Fault, nil
	case finding.Skipped != "":
		return finding.Skipped, nil
	}
	return "", json.Unmarshal(finding.Figures, figures)
}

func failures(r *report.Report) []string {
	found := slices.Clone(r.Weights.Faults)
	if more := r.Weights.Failed - len(found); more > 0 {
		found = append(found, fmt.Sprintf("%d more weights do not match the source", more))
	}
	if r.Forward != nil {
		if !(r.KLMean <= r.Limits.KL) {
			found = append(found, fmt.Sprintf("the mean KL is %.4g, above the limit of %g (--max-kl)", r.KLMean, r.Limits.KL))
		}
		if fault := layerFault(r.LayerErrors, r.Limits.LayerError); fault != "" {
			found = append(found, fault)
		}
		if fault := overflowFault(r.F16Peak); fault != "" {
			found = append(found, fault)
		}
	}
	if r.GradientCheck != nil && !r.GradientCheck.Passed {
		found = append(found, "the gradient check failed: "+r.GradientCheck.Reason)
	}
	return found
}

// Figures wraps a check's part of the report.
func Figures(figures any) (job.Finding, error) {
	data, err := json.Marshal(figures)
	return job.Finding{Figures: data}, err
}
