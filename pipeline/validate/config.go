package validate

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model"
)

// ConfigDiff lists the keys in which a candidate's config differs from its source's, and may not.
type ConfigDiff func(source, candidate *checkpoint.Config) []string

// diffSpecs is the ConfigDiff for our output in a self-contained file, whose config is rebuilt from its metadata.
func diffSpecs(source, candidate *checkpoint.Config) []string {
	sourceSpec, sourceErr := model.ParseConfig(source)
	candidateSpec, candidateErr := model.ParseConfig(candidate)
	if sourceErr != nil || candidateErr != nil {
		return source.Diff(candidate)
	}
	return sourceSpec.Diff(candidateSpec)
}

// ConfigFault says how a candidate's config differs from its source's, apart from the keys on how weights are stored.
func ConfigFault(source, candidate *checkpoint.Config, diff ConfigDiff) (fault string, err error) {
	switch {
	case source == nil:
		return "", nil
	case candidate == nil:
		return "the candidate has no config.json", nil
	}
	if source, err = codec.WithoutStorageKeys(source); err != nil {
		return "", err
	}
	if candidate, err = codec.WithoutStorageKeys(candidate); err != nil {
		return "", err
	}
	if keys := diff(source, candidate); len(keys) > 0 {
		return "config.json differs from the source's in " + strings.Join(keys, ", "), nil
	}
	return "", nil
}

// methodFault says how a config would make loaders expect other weights than there are.
func methodFault(candidate *codec.Model) string {
	if candidate.Method != "" && !slices.ContainsFunc(candidate.Weights(), (*codec.Weight).IsPacked) {
		return "the candidate's config says that it is quantized with " + candidate.Method +
			", but its weights are dense"
	}
	for _, weight := range candidate.Weights() {
		needed := weight.Traits().Method
		if needed != "" && needed != candidate.Method && candidate.Checkpoint.Config != nil {
			return "the candidate's weights are " + strings.ToUpper(weight.Format) +
				", but its config.json does not say so"
		}
	}
	return ""
}
