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
	"github.com/requant-project/requant/pipeline/validate/generation"
	"github.com/requant-project/requant/target/loading"
)

// defaultLimits returns the limits of a candidate's coarsest format.
func defaultLimits(candidate *codec.Model) report.Limits {
	limits := codec.DenseLimits.Model
	for _, weight := range candidate.Weights() {
		if own := weight.Traits().Limits.Model; own.KL > limits.KL {
			limits = own
		}
	}
	return limits
}

// Judge turns the findings of a task into a report with a verdict. The caller names the two sides.
func Judge(source, candidate *codec.Model, task job.CheckTask) (*report.Report, error) {
	r := &report.Report{
		Version: report.Version, Requant: build.Version(), Run: task.Run, Device: task.Forward.Device,
		Failures: []string{}, Notes: slices.Concat(task.Weights.Notes, task.Forward.Notes, task.Gradient.Notes),
	}
	if _, err := take(r, task.Weights, &r.Weights); err != nil {
		return nil, err
	}
	var err error
	if r.ForwardSkipped, err = take(r, task.Forward, &r.Forward); err != nil {
		return nil, err
	}
	if r.GradientCheckSkipped, err = take(r, task.Gradient, &r.GradientCheck); err != nil {
		return nil, err
	}
	r.Source = source.Summary("")
	r.Notes = append(r.Notes, model.DepthNotes(source)...)
	if candidate != nil {
		r.Candidate, r.Limits = candidate.Summary(""), defaultLimits(candidate)
		isCopy := task.Draft != nil && !candidate.IsSelfContained
		fault, err := configFault(source.Checkpoint.Config, candidate.Checkpoint.Config, isCopy)
		if err != nil {
			return nil, err
		}
		if fault = cmp.Or(fault, untruthfulConfig(candidate)); fault != "" {
			r.Failures = append(r.Failures, fault)
		}
		if candidate.IsSelfContained && task.Draft == nil {
			r.Notes = append(r.Notes, "The tokenizer and chat template inside the candidate's file were not compared.")
		}
		loaded := loading.Check(source, candidate, task.Draft != nil)
		r.Failures, r.Notes = append(r.Failures, loaded.Faults...), append(r.Notes, loaded.Notes...)
		r.NotLoadedBy = loaded.NotLoadedBy
	}
	if task.Checks.MaxKL != nil {
		r.Limits.KL = *task.Checks.MaxKL
	}
	if r.Forward == nil && task.Forward.Figures != nil {
		if err := judgeHidden(r, task.Forward); err != nil {
			return nil, err
		}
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
func JudgePair(ctx context.Context, source, candidate *codec.Model, task job.CheckTask) (*report.Report, error) {
	r, err := Judge(source, candidate, task)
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
