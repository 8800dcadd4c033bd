package validate

import (
	"maps"
	"reflect"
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

// untruthfulConfig says how a config would make loaders expect other weights than there are.
func untruthfulConfig(candidate *codec.Model) string {
	if candidate.Method != "" && !slices.ContainsFunc(candidate.Weights(), (*codec.Weight).IsPacked) {
		return "the candidate's config says that it is quantized with " + candidate.Method + ", but its weights are dense"
	}
	for _, weight := range candidate.Weights() {
		needed := weight.Traits().Method
		if needed != "" && needed != candidate.Method && candidate.Checkpoint.Config != nil {
			return "the candidate's weights are " + strings.ToUpper(weight.Format) + ", but its config.json does not say so"
		}
	}
	return ""
}

func differingKeys(source, candidate *checkpoint.Config, ours bool) ([]string, error) {
	source, err := codec.WithoutStorageKeys(source)
	if err != nil {
		return nil, err
	}
	if candidate, err = codec.WithoutStorageKeys(candidate); err != nil {
		return nil, err
	}
	if ours {
		return source.Diff(candidate), nil
	}
	sourceModel, sourceErr := model.ParseConfig(source)
	candidateModel, candidateErr := model.ParseConfig(candidate)
	if sourceErr == nil && candidateErr == nil {
		return sourceModel.Diff(candidateModel), nil
	}
	return materialKeys(source, candidate, sourceErr != nil && candidateErr != nil), nil
}

// materialKeys compares configs that cannot both be parsed. If neither can, a key
// on one side only may be a default that was spelled out, and is let through.
func materialKeys(source, candidate *checkpoint.Config, neitherKnown bool) (keys []string) {
	if !reflect.DeepEqual(rotation(source), rotation(candidate)) {
		keys = append(keys, "the RoPE settings")
	}
	for _, key := range source.Diff(candidate) {
		before, inSource := source.Raw(key)
		after, inCandidate := candidate.Raw(key)
		sourcePart, sourceErr := checkpoint.ParseConfig(before)
		candidatePart, candidateErr := checkpoint.ParseConfig(after)
		switch {
		case slices.Contains(bookkeepingKeys, key), slices.Contains(ropeKeys, key), neitherKnown && inSource != inCandidate:
		case strings.HasSuffix(key, "_config") && sourceErr == nil && candidateErr == nil:
			for _, inner := range materialKeys(sourcePart, candidatePart, neitherKnown) {
				keys = append(keys, key+"."+inner)
			}
		default:
			keys = append(keys, key)
		}
	}
	return keys
}

// ropeKeys are spelled otherwise by transformers 4 and 5. The later ones win.
var ropeKeys = []string{"rope_theta", "rope_parameters", "rope_scaling"}

// rotation returns a config's RoPE settings in one spelling, less those that are at their defaults.
func rotation(config *checkpoint.Config) map[string]any {
	settings := map[string]any{}
	for _, key := range ropeKeys {
		var value any
		_, _ = config.Get(key, &value) // only Python's NaN and Infinity fail, and count as absent
		if section, isSection := value.(map[string]any); isSection {
			maps.Copy(settings, section)
		} else {
			settings[key] = value
		}
	}
	if settings["rope_type"] == nil {
		settings["rope_type"] = settings["type"]
	}
	maps.DeleteFunc(settings, func(key string, value any) bool {
		return value == nil || key == "type" || key == "rope_type" && value == "default" || key == "rope_theta" && value == 10000.0 ||
			key == "partial_rotary_factor" // transformers 5 copies it here from the top level
	})
	return settings
}
