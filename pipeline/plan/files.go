package plan

import (
	"context"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
)

// AddFiles lists the side files that the output gets, and those that it does not.
func (p *Plan) AddFiles(ctx context.Context, model *codec.Model, choice job.FileChoice) error {
	selection, err := sidefiles.Select(ctx, model.Checkpoint, choice)
	if err != nil {
		return err
	}
	p.LeftOut = append(p.LeftOut, selection.LeftOut...)
	for _, file := range selection.Files {
		if file.Path == sidefiles.AdapterConfigName && slices.Contains(p.Encoding.StagesOn(), job.StageScales) {
			return job.Refuse("calibration rescales the inputs of the layers that the adapter in %s reads, so the "+
				"adapter would be wrong: merge it first, or leave it out with --exclude 'adapter_*'", p.Source.Name)
		}
		var reason string
		switch isOneFile := p.Container().IsSelfContained(); {
		case isOneFile && file.Path == sidefiles.AdapterConfigName:
			return job.Refuse("a %s file cannot hold the adapter in %s: merge it first, or leave it out with "+
				"--exclude 'adapter_*'", p.Extension, p.Source.Name)
		case isOneFile && !file.Optional && !file.Included:
			reason = "is not needed beside a " + p.Extension + " file"
		case reader.DescribesQuantization(model, file.Path):
			reason = "describes the source's quantization"
		}
		if reason != "" {
			p.LeftOut = append(p.LeftOut, report.LeftOut{Name: file.Path, Reason: reason, IsFile: true})
			continue
		}
		p.Files = append(p.Files, file)
		p.Overview.DiskBytes += file.Size
	}
	return nil
}
