package validate

import (
	"cmp"
	"context"
	"fmt"
	"path"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/report/htmlreport"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/validate/generation"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/target"
)

// maxLeftOut keeps a report small when a model has an activation scale for each of its many experts.
const maxLeftOut = 200

// JudgeDraft passes the verdict on a conversion, and saves and returns its report: among
// the files to publish if it passed, and at the top of the work folder if not.
func JudgeDraft(ctx context.Context, j *work.Job, task job.CheckTask) ([]byte, error) {
	if err := j.CheckSource(ctx); err != nil {
		return nil, err
	}
	draft := *task.Draft
	readBack, err := gatherUnits(ctx, j, draft.Units)
	if err != nil {
		return nil, err
	}
	readBack.Notes = j.Plan.Overview.Notes
	if task.Weights, err = readBack.Finding(); err != nil {
		return nil, err
	}
	var candidate *codec.Model
	if readBack.Failed == 0 {
		if candidate, err = j.OpenDraft(ctx, draft); err != nil {
			return nil, err
		}
		defer candidate.Close()
	}
	task.Checks.MaxKL = cmp.Or(j.Plan.Encoding.TargetKL, task.Checks.MaxKL)
	diff := (*checkpoint.Config).Diff
	if j.Plan.Container().IsSelfContained() {
		diff = diffSpecs
	}
	verdict, err := Judge(j.Source, candidate, task, diff)
	if err != nil {
		return nil, err
	}
	verdict.Source.Name, verdict.Candidate.Name = j.Plan.Source.Name, path.Base(draft.Request.Output)
	verdict.LeftOut = j.Plan.LeftOut[max(0, len(j.Plan.LeftOut)-maxLeftOut):]
	verdict.LeftOutCount = len(j.Plan.LeftOut)
	if err := addCalibration(ctx, j, draft.Units, verdict); err != nil {
		return nil, err
	}
	if j.Plan.Search != nil {
		addSearch(j.Plan.Search.Found, verdict)
	}
	if candidate != nil && len(draft.Request.Exclude) > 0 {
		// Side files are copies, so only the user's own choice can make them differ from the source's.
		differences, err := generation.Faults(ctx, j.Source.Checkpoint, candidate.Checkpoint)
		if err != nil {
			return nil, err
		}
		for _, difference := range differences {
			verdict.Notes = append(verdict.Notes, "With --exclude, "+difference+".")
		}
	}
	dir := j.Path
	if verdict.Passed {
		dir, verdict.WeightFiles = j.Files(draft.Files), j.Plan.ShardNames()
		if verdict.Files, err = listCopies(ctx, j, dir); err != nil {
			return nil, err
		}
	}
	return save(ctx, j, dir, verdict, readBack.Tensors)
}

func listCopies(ctx context.Context, j *work.Job, dir string) ([]report.File, error) {
	files := make([]report.File, len(j.Plan.Files))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8) // in a bucket, each file is a request
	for i, file := range j.Plan.Files {
		files[i].Path = file.Path
		group.Go(func() (err error) {
			files[i].SHA256, err = storage.SHA256(ctx, j.Store, storage.Join(dir, file.Path))
			return err
		})
	}
	return files, group.Wait()
}

// addSearch fails a conversion whose target is out of reach. found is nil if the job stopped before its search.
func addSearch(found *report.Search, verdict *report.Report) {
	verdict.Search = found
	if found == nil || found.Chosen != nil {
		return
	}
	last := found.Curve[len(found.Curve)-1]
	evidence := fmt.Sprintf("at %v it is %.3g on the search text", job.ByteSize(last.Bytes), last.KL)
	for _, point := range found.Curve {
		if point.MissedKL > 0 {
			evidence = fmt.Sprintf("at %v it was %.3g on the validation text", job.ByteSize(point.Bytes), point.MissedKL)
		}
	}
	verdict.Passed = false
	verdict.Failures = append(verdict.Failures, fmt.Sprintf(
		"a mean KL of %g needs more than half of the weights dense (%s): "+
			"raise --target-kl, or try %s", found.TargetKL, evidence, target.EightBitFlag))
}

// gatherUnits collects what each unit's read-back found.
func gatherUnits(ctx context.Context, j *work.Job, units []job.Unit) (*Comparison, error) {
	all := &Comparison{}
	for index, unit := range units {
		if unit.Fault != "" {
			all.Fail(unit.Fault)
		}
		if unit.Attempt == "" {
			continue
		}
		table, err := storage.ReadFile(ctx, j.Store, j.Units.Table(index, unit.Attempt))
		if err != nil {
			return nil, err
		}
		rows, err := report.ParseTable(table)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			all.Pass(row)
		}
	}
	if all.Failed == 0 && all.Checked != len(j.Source.Weights()) {
		return nil, job.Refuse("only %d of the source's %d weights were read back",
			all.Checked, len(j.Source.Weights()))
	}
	return all, nil
}

// save writes the report's three files, and returns the last, which is the JSON.
func save(ctx context.Context, j *work.Job, dir string, verdict *report.Report, rows []report.Tensor) ([]byte, error) {
	table, tableErr := report.MarshalTable(rows)
	page, pageErr := htmlreport.Marshal(verdict, rows)
	data, err := verdict.Marshal()
	err = cmp.Or(tableErr, pageErr, err)
	names, contents := []string{report.TableName, report.PageName, report.FileName}, [][]byte{table, page, data}
	for i := 0; i < len(names) && err == nil; i++ {
		err = storage.WriteFile(ctx, j.Store, storage.Join(dir, names[i]), contents[i])
	}
	return data, err
}
