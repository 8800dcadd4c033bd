package activities

import (
	"cmp"
	"context"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/validate/thirdparty"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// Locate fetches the two sides of a Validate workflow.
func (a *Activities) Locate(ctx context.Context, request job.Validate) (job.Pair, error) {
	return run(ctx, func(ctx context.Context, progress stream.Progress) (pair job.Pair, err error) {
		var source, candidate *codec.Model
		if pair.Source, source, err = a.host.sources().Fetch(ctx, request.Source, progress); err != nil {
			return pair, err
		}
		defer source.Close()
		if pair.Candidate, candidate, err = a.host.sources().Fetch(ctx, request.Candidate, progress); err != nil {
			return pair, err
		}
		defer candidate.Close()
		if pair.Checks, err = a.host.preparer().Checks(ctx, source, request.Checks); err != nil {
			return pair, err
		}
		err = a.addDevices(ctx, request.Device, &pair.Checks)
		return pair, err
	})
}

// CompareWeights compares every weight of a pair's candidate with its source.
func (a *Activities) CompareWeights(ctx context.Context, task job.CheckTask) (job.Finding, error) {
	return run(ctx, func(ctx context.Context, progress stream.Progress) (job.Finding, error) {
		return withSides(ctx, a.host, task, func(source, candidate *codec.Model) (job.Finding, error) {
			comparison, err := thirdparty.CompareWeights(ctx, source, candidate, progress)
			if err != nil {
				return job.Finding{}, err
			}
			return comparison.Finding()
		})
	})
}

// CompareForward runs source and candidate side by side.
func (a *Activities) CompareForward(ctx context.Context, task job.CheckTask) (job.Finding, error) {
	return a.runModels(ctx, task, validate.Runner.Forward)
}

// CheckGradient checks that the candidate can be trained through.
func (a *Activities) CheckGradient(ctx context.Context, task job.CheckTask) (job.Finding, error) {
	return a.runModels(ctx, task, validate.Runner.Gradient)
}

func (a *Activities) runModels(
	ctx context.Context, task job.CheckTask, check func(validate.Runner, context.Context) (job.Finding, error),
) (job.Finding, error) {
	return run(ctx, func(ctx context.Context, progress stream.Progress) (job.Finding, error) {
		if err := a.host.preparer().AllowText(task.Checks); err != nil {
			return job.Finding{}, err
		}
		return withSides(ctx, a.host, task, func(source, candidate *codec.Model) (finding job.Finding, err error) {
			runner := validate.Runner{Source: source, Candidate: candidate, Checks: task.Checks, Progress: progress}
			err = a.devices.Use(ctx, task.Checks.Device, func(group tensor.Group) error {
				runner.Devices = group
				finding, err = check(runner, ctx)
				return err
			})
			return finding, err
		})
	})
}

// Judge passes the verdict. A conversion's report is saved among its files or, if it failed, in its work folder.
func (a *Activities) Judge(ctx context.Context, task job.CheckTask) (job.Result, error) {
	// A GPU that failed during the job is known only to its worker. That is this one, if no other took part.
	if here, err := a.devices.Describe(task.Checks.Device); err == nil && here.Name == task.Forward.Device {
		task.DeviceHint = cmp.Or(here.Hint, task.DeviceHint)
	}
	if task.Draft != nil {
		return runJob(ctx, a.host, *task.Draft, func(j *work.Job, _ stream.Progress) (job.Result, error) {
			return a.judgeDraft(ctx, j, task)
		})
	}
	return run(ctx, func(ctx context.Context, _ stream.Progress) (job.Result, error) {
		return withSides(ctx, a.host, task, func(source, candidate *codec.Model) (job.Result, error) {
			verdict, err := thirdparty.Judge(ctx, source, candidate, task)
			if err != nil {
				return job.Result{}, err
			}
			verdict.Source.Name, verdict.Candidate.Name = task.Pair.Source.Name, task.Pair.Candidate.Name
			data, err := verdict.Marshal()
			if err != nil {
				return job.Result{}, err
			}
			return newResult(data, "")
		})
	})
}

func (a *Activities) judgeDraft(ctx context.Context, j *work.Job, task job.CheckTask) (job.Result, error) {
	destination, err := a.host.destination(task.Draft.Request.Output)
	if err != nil {
		return job.Result{}, err
	}
	saved, err := validate.JudgeDraft(ctx, j, task)
	if err != nil {
		return job.Result{}, err
	}
	result, err := newResult(saved, destination.Path)
	if !result.Passed {
		result.Output, result.ReportPath = "", storage.Join(j.Path, report.FileName)
	}
	return result, err
}

func newResult(saved []byte, output string) (job.Result, error) {
	verdict, err := report.Parse(saved)
	if err != nil {
		return job.Result{}, err
	}
	result := job.Result{Report: saved, Output: output}
	result.Passed, result.Failures = verdict.Passed, verdict.Failures
	if verdict.Forward != nil {
		result.KLMean = &verdict.KLMean
	}
	if output != "" {
		result.ReportPath = storage.Join(output, report.FileName)
	}
	return result, nil
}

// withSides calls use with the source and the candidate of a task.
func withSides[T any](
	ctx context.Context, h *Host, task job.CheckTask, use func(source, candidate *codec.Model) (T, error),
) (result T, err error) {
	if task.Draft != nil {
		return withJob(ctx, h, *task.Draft, func(j *work.Job) (T, error) {
			candidate, err := j.OpenDraft(ctx, *task.Draft)
			if err != nil {
				return result, err
			}
			defer candidate.Close()
			return use(j.Source, candidate)
		})
	}
	defer func() { err = h.allowForOutage(err, task.Pair.Source.Path, task.Pair.Candidate.Path) }()
	source, err := h.sources().Open(ctx, task.Pair.Source)
	if err != nil {
		return result, h.blameWorker(err, job.ErrorRefused)
	}
	defer source.Close()
	candidate, err := h.sources().Open(ctx, task.Pair.Candidate)
	if err != nil {
		return result, h.blameWorker(err, job.ErrorRefused)
	}
	defer candidate.Close()
	return use(source, candidate)
}
