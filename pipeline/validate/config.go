package validate

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model"
)

// bookkeepingKeys play no part in a model's mathematics.
var bookkeepingKeys = []string{
	"transformers_version", "_name_or_path", "_attn_implementation_autoset", "use_cache", "architectures", "auto_map",
	"bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "unsloth_version", "unsloth_fixed",
}

// configFault says how a candidate's config departs from its source's. In our own outputs
// only the keys on storage may differ; in another tool's, whatever leaves the mathematics alone.
func configFault(source, candidate *checkpoint.Config, ours bool) (string, error) {
	switch {
	case source == nil:
		return "", nil
	case candidate == nil:
		return "the candidate has no config.json", nil
	}
	keys, err := differingKeys(source, candidate, ours)
	if err != nil || len(keys) == 0 {
		return "", err
	}
	return "config.json differs from the source's in " + strings.Join(keys, ", "), nil
}

func differingKeys(source, candidate *checkpoint.Config, ours bool) ([]string, error) {
	source, err := codec.WithoutStorageKeys(source)
	if err != nil {
		return nil, err
	}
	if candidate, err = codec.WithoutStorageKeys(candidate); err != nil {
		return nil, err
	}
	keys := source.Diff(candidate)
	if ours {
		return keys, nil
	}
	sourceModel, sourceErr := model.ParseConfig(source)
	candidateModel, candidateErr := model.ParseConfig(candidate)
	if sourceErr == nil && candidateErr == nil {
		return sourceModel.Differences(candidateModel), nil
	}
	// Of an unknown architecture, a key on one side only may be a default that was spelled out.
	neitherKnown := sourceErr != nil && candidateErr != nil
	return slices.DeleteFunc(keys, func(key string) bool {
		_, inSource := source.Raw(key)
		_, inCandidate := candidate.Raw(key)
		return slices.Contains(bookkeepingKeys, key) || neitherKnown && inSource != inCandidate
	}), nil
}
