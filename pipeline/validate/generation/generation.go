// Package generation checks that a candidate would generate as its source does, weights aside: that it has
// the same tokenizer, chat template, stop tokens and decoding settings, and the files that loaders need.
package generation

import (
	"context"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
)

// side is the source or the candidate.
type side struct {
	*sidefiles.Folder
	dir    string
	config *checkpoint.Config
}

func newSide(ctx context.Context, model *checkpoint.Checkpoint) side {
	return side{sidefiles.NewFolder(ctx, model.Store, model.Dir), model.Dir, model.Config}
}

func (s side) hasAny(matches func(name string) bool) bool {
	return slices.ContainsFunc(s.List("."), matches)
}

// Faults lists how a candidate departs from its source. What the source lacks or has damaged is not compared.
func Faults(ctx context.Context, sourceModel, candidateModel *checkpoint.Checkpoint) (faults []string, err error) {
	if sourceModel.Dir == "" || candidateModel.Dir == "" {
		return nil, nil // a lone file has no side files, and the check of the config reports that
	}
	source, candidate := newSide(ctx, sourceModel), newSide(ctx, candidateModel)
	type check func(ctx context.Context, source, candidate side) ([]string, error)
	for _, check := range []check{missingFiles, settingsFaults, tokenizerFaults, templateFaults} {
		found, err := check(ctx, source, candidate)
		if job.IsRefusal(err) {
			found, err = []string{"the candidate's " + strings.TrimPrefix(err.Error(), candidate.dir+"/")}, nil
		}
		if err != nil {
			return nil, err
		}
		faults = append(faults, found...)
	}
	if err := source.Err(); err != nil {
		return nil, err
	}
	return slices.Compact(faults), candidate.Err()
}

func missingFiles(_ context.Context, source, candidate side) (faults []string, err error) {
	if source.hasAny(sidefiles.IsVocabulary) && !candidate.hasAny(sidefiles.IsVocabulary) {
		faults = append(faults, "the candidate has no tokenizer files, which the source has")
	}
	if source.hasAny(sidefiles.IsProcessorConfig) && !candidate.hasAny(sidefiles.IsProcessorConfig) {
		faults = append(faults,
			"the candidate has no preprocessor_config.json or processor_config.json, which the source has")
	}
	for _, code := range candidate.RemoteCode() {
		if source.HasFile(code) && !candidate.HasFile(code) {
			faults = append(faults, "the candidate's config names the remote code in "+code+", which is missing")
		}
	}
	if candidate.HasFile(sidefiles.AdapterConfigName) && !source.HasFile(sidefiles.AdapterConfigName) {
		faults = append(faults, "the candidate has an "+sidefiles.AdapterConfigName+
			", so loaders would apply an adapter that the source does not have")
	}
	return faults, nil
}

// ignoreDamage is for an error from reading the source, which is no fault of the candidate.
func ignoreDamage(err error) error {
	if job.IsRefusal(err) {
		return nil
	}
	return err
}
