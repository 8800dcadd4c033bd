package plan

import (
	"cmp"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target"
)

// Search is the part of a plan that has a target for its KL. The first plan, the baseline, is that of
// the same job without one. The search measures the baseline's output and revises the plan.
type Search struct {
	// Windows are the tokens to measure on.
	Windows [][]int32 `json:"windows"`
	// MeasuresKey is equal for two plans whose searches measure the same things, and
	// ChoicesKey for two that also have the same target and validation text.
	MeasuresKey string `json:"measures_key"`
	ChoicesKey  string `json:"choices_key"`
	// IsMixed is set in a revision that keeps some module dense.
	IsMixed bool `json:"is_mixed,omitempty"`
	// Found is nil in the baseline.
	Found *report.Search `json:"found,omitempty"`
}

// AddSearch makes a complete plan a baseline, given the tokens of the search and of the gate.
func (p *Plan) AddSearch(windows, validation [][]int32) {
	measures := Digest(mustMarshal([]any{p.Key(), windows}))
	p.Search = &Search{
		Windows:     windows,
		MeasuresKey: Digest([]byte(measures + p.Fingerprint)),
		ChoicesKey:  Digest(mustMarshal([]any{measures, validation, p.Encoding.TargetKL})),
	}
}

// Module is the smallest part that can stay dense: one linear layer, or all those that vLLM fuses.
type Module struct {
	Name    string
	Linears []model.Linear
	// Parameters counts its elements, and Bytes is what keeping it dense adds to the output.
	Parameters, Bytes int64
}

// Role is that of all its layers.
func (m Module) Role() model.Role { return m.Linears[0].Role }

// Patterns name the module to --skip.
func (m Module) Patterns() (patterns []string) {
	if m.Role() == model.Routed {
		return []string{m.Name}
	}
	for _, linear := range m.Linears {
		patterns = append(patterns, linear.Module)
	}
	return patterns
}

// Modules lists, block by block, what a plan quantizes. source is in the plan's View.
func (p *Plan) Modules(source *codec.Model, config *model.Spec) (modules []Module) {
	entries, positions := map[string]Entry{}, map[string]int{}
	for _, unit := range p.Units {
		for _, entry := range unit.Weights {
			entries[entry.Name] = entry
		}
	}
	for _, linear := range config.Linears() {
		entry, name := entries[linear.Module+codec.WeightSuffix], cmp.Or(linear.Fused, linear.Module)
		if entry.Reason != "" || entry.Name == "" { // an expert that stays fused has no entry of its own
			continue
		}
		if _, listed := positions[name]; !listed {
			positions[name] = len(modules)
			modules = append(modules, Module{Name: name})
		}
		weight, _ := source.Weight(entry.Name) // the plan was made from this source
		module := &modules[positions[name]]
		module.Linears = append(module.Linears, linear)
		module.Parameters += int64(weight.Elements())
		module.Bytes += sizeIn(target.Unquantized(weight), weight) - sizeIn(p.FormatOf(entry), weight)
	}
	return modules
}

const reasonTarget = "stays dense to meet --target-kl"

// Revise returns a baseline with some modules dense. Its weights are those that --skip would give.
func (p *Plan) Revise(source *codec.Model, dense []Module) (*Plan, error) {
	encoding, kept := p.Encoding, map[string]bool{}
	for _, module := range dense {
		encoding.Skip = slices.Concat(encoding.Skip, module.Patterns())
		for _, linear := range module.Linears {
			kept[linear.Module+codec.WeightSuffix] = true
		}
	}
	revised, err := New(source, p.Source, encoding)
	if err != nil {
		return nil, err
	}
	for _, unit := range revised.Units {
		for i, entry := range unit.Weights {
			if kept[entry.Name] {
				unit.Weights[i].Reason = reasonTarget
			}
		}
	}
	if p.Calibration != nil {
		calibration := *p.Calibration
		calibration.FirstUnit = revised.Calibration.FirstUnit
		revised.Calibration = &calibration
	}
	revised.Fingerprint, revised.Files, revised.LeftOut = p.Fingerprint, p.Files, p.LeftOut
	revised.Search = new(*p.Search)
	revised.Search.IsMixed = len(dense) > 0
	revised.Overview.DiskBytes = p.Overview.DiskBytes
	// Keep the notes that planning again does not repeat: those on the chosen options and on the text.
	again, err := New(source, p.Source, p.Encoding)
	if err != nil {
		return nil, err
	}
	isRepeated := func(note string) bool { return slices.Contains(again.Overview.Notes, note) }
	added := slices.DeleteFunc(slices.Clone(p.Overview.Notes), isRepeated)
	revised.Overview.Notes = append(revised.Overview.Notes, added...)
	return revised, nil
}

// calibrationPasses is roughly what calibrating a block costs, in forward passes through it.
const calibrationPasses = 3

// SharedBlocks finds the calibrated blocks that are worth taking from another revision, and maps their units here
// to their units there. The block after a run of shared ones has to compute its input from the first block on,
// so a short run deep in the model is not shared.
func (p *Plan) SharedBlocks(other *Plan) map[int]int {
	shared := map[int]int{}
	if p.Calibration == nil {
		return shared
	}
	ours, theirs := p.Calibration.FirstUnit, other.Calibration.FirstUnit
	layers := len(p.Units) - ours
	for start, end := 0, 0; start < layers; start = end + 1 {
		for end = start; end < layers && slices.Equal(p.Units[ours+end].Weights, other.Units[theirs+end].Weights); {
			end++
		}
		if end == layers || calibrationPasses*(end-start) >= end {
			for layer := start; layer < end; layer++ {
				shared[ours+layer] = theirs + layer
			}
		}
		if p.Encoding.Tune > 0 {
			break // a tuned block depends on all before it
		}
	}
	return shared
}
