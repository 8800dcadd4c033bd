package validate

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/internal/build"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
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
func Judge(source, candidate *codec.Model, task job.CheckTask, diff ConfigDiff) (*report.Report, error) {
	r := &report.Report{
		Version: report.Version, Requant: build.Version(), Run: task.Run, Device: task.Forward.Device,
		Failures: []string{}, Notes: []string{},
	}
	if task.DeviceHint != "" {
		r.Notes = append(r.Notes, task.DeviceHint)
	}
	var damaged error
	// add copies a finding into the report, and returns the reason if it has no figures.
	add := func(finding job.Finding, figures any) string {
		r.Notes = append(r.Notes, finding.Notes...)
		if finding.Fault != "" {
			r.Failures = append(r.Failures, finding.Fault)
		} else if finding.Skipped == "" {
			damaged = cmp.Or(damaged, json.Unmarshal(finding.Figures, figures))
		}
		return cmp.Or(finding.Fault, finding.Skipped)
	}
	add(task.Weights, &r.Weights)
	r.ForwardSkipped = add(task.Forward, &r.Forward)
	r.GradientCheckSkipped = add(task.Gradient, &r.GradientCheck)
	if r.Forward == nil && task.Forward.Figures != nil {
		damaged = cmp.Or(damaged, json.Unmarshal(task.Forward.Figures, &r.HiddenStates))
	}
	if damaged != nil {
		return nil, damaged
	}
	r.Source = source.Summary("")
	r.Notes = append(r.Notes, model.DepthNotes(source)...)
	if candidate != nil {
		r.Candidate = candidate.Summary("")
		r.Limits = defaultLimits(candidate)
		fault, err := ConfigFault(source.Checkpoint.Config, candidate.Checkpoint.Config, diff)
		if err != nil {
			return nil, err
		}
		if fault = cmp.Or(fault, methodFault(candidate)); fault != "" {
			r.Failures = append(r.Failures, fault)
		}
		if candidate.IsSelfContained && task.Draft == nil {
			r.Notes = append(r.Notes, "The tokenizer and chat template inside the candidate's file were not compared.")
		}
		loaded := loading.Check(source, candidate, task.Draft != nil)
		r.Failures = append(r.Failures, loaded.Faults...)
		r.Notes = append(r.Notes, loaded.Notes...)
		r.NotLoadedBy = loaded.NotLoadedBy
	}
	if task.Checks.MaxKL != nil {
		r.Limits.KL = *task.Checks.MaxKL
	}
	if r.HiddenStates != nil {
		// KL grows as the square of this error. With this factor, both limits stop about the same damage.
		r.Limits.OutputError = math.Round(70*math.Sqrt(r.Limits.KL)) / 100
	}
	r.Failures = append(r.Failures, failures(r)...)
	r.Passed = len(r.Failures) == 0
	r.SetVerified()
	return r, nil
}

// failures lists what a report's figures show to be wrong.
func failures(r *report.Report) []string {
	found := slices.Clone(r.Weights.Faults)
	if more := r.Weights.Failed - len(found); more > 0 {
		found = append(found, fmt.Sprintf("%d more weights do not match the source", more))
	}
	if r.Forward != nil {
		if !(r.KLMean <= r.Limits.KL) {
			found = append(found,
				fmt.Sprintf("the mean KL is %.4g, above the limit of %g (--max-kl)", r.KLMean, r.Limits.KL))
		}
		found = append(found, layerFault(r.LayerErrors, r.Limits.LayerError), overflowFault(r.F16Peak))
	}
	if states := r.HiddenStates; states != nil {
		if states.OutputError > r.Limits.OutputError {
			found = append(found, fmt.Sprintf("the final hidden states are off by %.3g of their spread, "+
				"above the limit of %g", states.OutputError, r.Limits.OutputError))
		}
		found = append(found, layerFault(states.LayerErrors, r.Limits.LayerError), overflowFault(states.F16Peak))
	}
	if r.GradientCheck != nil && !r.GradientCheck.Passed {
		found = append(found, "the gradient check failed: "+r.GradientCheck.Reason)
	}
	return slices.DeleteFunc(found, func(fault string) bool { return fault == "" })
}

// layerFault names the first layer whose hidden state is further from the source's than limit.
func layerFault(layerErrors []float64, limit float64) string {
	layer := slices.IndexFunc(layerErrors, func(e float64) bool { return !(e <= limit) })
	if layer < 0 {
		return ""
	}
	return fmt.Sprintf("the hidden state after layer %d is off by %.3g of its norm, above the limit of %g",
		layer, layerErrors[layer], limit)
}
