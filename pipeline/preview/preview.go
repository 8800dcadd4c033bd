// Package preview says what a conversion would do, without writing anything.
package preview

import (
	"context"
	"slices"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/prepare"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/stream"
)

// version is that of the JSON that `requant plan --json` prints.
const version = 1

// Preview is a plan as people and their scripts read it.
type Preview struct {
	Version int `json:"version"`
	job.Overview
	Device job.Device `json:"device"`
	// ForwardSkipped says why only the weights would be checked.
	ForwardSkipped string           `json:"forward_skipped,omitempty"`
	Tensors        []plan.Entry     `json:"tensors"`
	Files          []sidefiles.File `json:"files"`
	LeftOut        []report.LeftOut `json:"left_out"`
}

// New plans a conversion whose checks would run on a device. It needs no output.
func New(
	ctx context.Context, opener source.Opener, request job.Convert, device job.Device, progress stream.Progress,
) (*Preview, error) {
	request.Output = "unused"
	if err := request.Normalize(); err != nil {
		return nil, err
	}
	location, model, err := opener.Peek(ctx, request.Source)
	if err != nil {
		return nil, err
	}
	defer model.Close()
	preparer := prepare.Preparer{Roots: opener.Roots, Offline: true, Progress: progress}
	p, checks, err := preparer.Conversion(ctx, model, location, request)
	if err != nil {
		return nil, err
	}
	preview := &Preview{
		Version: version, Overview: p.Overview, Device: device, ForwardSkipped: checks.ForwardSkipped,
		Files: p.Files, LeftOut: p.LeftOut,
	}
	preview.Estimate(checks, device)
	for _, unit := range p.Units {
		preview.Tensors = append(preview.Tensors, unit.Weights...)
	}
	return preview, nil
}

// DenseGroup counts the tensors that do not get the target format, for one reason.
type DenseGroup struct {
	Reason  string `json:"reason"`
	Count   int    `json:"count"`
	Example string `json:"example"`
}

// Dense lists the reasons in the order that they first come up.
func (p *Preview) Dense() []DenseGroup {
	groups := []DenseGroup{}
	for _, entry := range p.Tensors {
		if entry.Reason == "" {
			continue
		}
		i := slices.IndexFunc(groups, func(group DenseGroup) bool { return group.Reason == entry.Reason })
		if i < 0 {
			i, groups = len(groups), append(groups, DenseGroup{Reason: entry.Reason, Example: entry.Name})
		}
		groups[i].Count++
	}
	return groups
}
