package generation

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/requant-project/requant/formats/checkpoint"
)

const settingsName = "generation_config.json"

// setting is a key of generation_config.json that changes what is generated, with transformers' default.
type setting struct {
	key      string
	fallback any
}

// Padding, caching and the longest length are left out, and so is do_sample, which quantizers set in order to save.
var (
	tokenSettings    = []setting{{"eos_token_id", nil}, {"bos_token_id", nil}, {"decoder_start_token_id", nil}}
	decodingSettings = []setting{
		{"forced_bos_token_id", nil}, {"forced_eos_token_id", nil}, {"bad_words_ids", nil}, {"stop_strings", nil},
		{"suppress_tokens", nil}, {"begin_suppress_tokens", nil}, {"min_new_tokens", nil}, {"num_beams", 1.0},
		{"temperature", 1.0}, {"top_p", 1.0}, {"top_k", 50.0}, {"min_p", nil},
		{"repetition_penalty", 1.0}, {"no_repeat_ngram_size", 0.0},
	}
)

// settings looks a key up in each of some configs in turn.
type settings []*checkpoint.Config

// value renders a setting so that equal meanings give equal text. A token id equals a list of just that id.
func (configs settings) value(s setting) string {
	value := s.fallback
	for _, config := range configs {
		var found any
		if isSet, err := config.Get(s.key, &found); isSet && err == nil {
			value = found
			break
		}
	}
	var ids []float64
	text, _ := json.Marshal(value) // it was JSON
	if json.Unmarshal(text, &ids) == nil && ids != nil {
		slices.Sort(ids)
		switch ids = slices.Compact(ids); len(ids) {
		case 0:
			return unset
		case 1:
			text, _ = json.Marshal(ids[0])
		default:
			text, _ = json.Marshal(ids)
		}
	}
	if string(text) == "null" {
		return unset
	}
	return string(text)
}

const unset = "not set"

// modelSettings are those of config.json, where a wrapper keeps its language model's in a section.
func (s side) modelSettings() settings {
	section, _ := s.config.Raw("text_config")
	textConfig, _ := checkpoint.ParseConfig(section) // nil, which reads as empty, for a model of one part
	return settings{s.config, textConfig}
}

// generationSettings are those that generate() uses: generation_config.json's or, without that file, config.json's.
func (s side) generationSettings() (settings, error) {
	if !s.HasFile(settingsName) {
		return s.modelSettings(), nil
	}
	config, err := s.Config(settingsName)
	return settings{config}, err
}

func settingsFaults(_ context.Context, source, candidate side) (faults []string, err error) {
	differs := func(where string, s setting, ours, theirs string) {
		faults = append(faults,
			fmt.Sprintf("%s is %s in the candidate's %s, and %s in the source", s.key, theirs, where, ours))
	}
	// Saving a config spells out the defaults of its class, so a key that one side lacks proves nothing.
	for _, s := range tokenSettings {
		ours, theirs := source.modelSettings().value(s), candidate.modelSettings().value(s)
		if ours != theirs && ours != unset && theirs != unset {
			differs(checkpoint.ConfigName, s, ours, theirs)
		}
	}
	wanted, err := source.generationSettings()
	if err != nil {
		return faults, ignoreDamage(err)
	}
	got, err := candidate.generationSettings()
	if err != nil {
		return nil, err
	}
	where := settingsName
	if !candidate.HasFile(settingsName) {
		if len(faults) > 0 {
			return faults, nil // they are the same settings
		}
		where = checkpoint.ConfigName + " (it has no " + settingsName + ")"
	}
	for _, s := range slices.Concat(tokenSettings, decodingSettings) {
		ours, theirs := wanted.value(s), got.value(s)
		if ours != theirs && (ours != unset || !slices.Contains(tokenSettings, s)) {
			differs(where, s, ours, theirs)
		}
	}
	return faults, nil
}
