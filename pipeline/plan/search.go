package plan

import (
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
)

// Search is the part of a plan that has a target for its KL or its size. The first plan, the baseline, is that of
// the same job without one. The search measures the baseline's output and revises the plan.
type Search struct {
	// Windows are the tokens to measure on.
	Windows [][]int32 `json:"windows"`
	// MeasuresKey is equal for two plans whose searches measure the same things, and
	// ChoicesKey for two that also have the same target and validation text.
	MeasuresKey string `json:"measures_key"`
	ChoicesKey  string `json:"choices_key"`
	// IsMixed is set in a revision that upgrades some module.
	IsMixed bool `json:"is_mixed,omitempty"`
	// Found is nil in the baseline.
	Found *report.Search `json:"found,omitempty"`
}

// AddSearch makes a complete plan a baseline, given the tokens of the search and of the gate.
func (p *Plan) AddSearch(windows, validation [][]int32) {
	measures := Digest(mustMarshal([]any{p.Key(), windows}))
	var goal any = p.Encoding.TargetKL
	if p.Encoding.TargetSize > 0 {
		goal = []any{"size", p.Encoding.TargetSize}
	}
	p.Search = &Search{
		Windows:     windows,
		MeasuresKey: Digest([]byte(measures + p.Fingerprint)),
		ChoicesKey:  Digest(mustMarshal([]any{measures, validation, goal})),
	}
}

// Revise returns a baseline with some upgrades. Those to dense weights do what --skip would.
func (p *Plan) Revise(source *codec.Model, upgrades []Upgrade) (*Plan, error) {
	encoding, variantOf := p.Encoding, map[string]string{}
	for _, upgrade := range upgrades {
		if upgrade.IsDense() {
			encoding.Skip = slices.Concat(encoding.Skip, upgrade.Patterns())
		}
		for _, linear := range upgrade.Linears {
			variantOf[linear.Module+codec.WeightSuffix] = upgrade.Variant
		}
	}
	revised, err := newMixed(source, p.Source, encoding, variantOf)
	if err != nil {
		return nil, err
	}
	for _, unit := range revised.Units {
		for i, entry := range unit.Weights {
			if variant, isUpgraded := variantOf[entry.Name]; isUpgraded && variant == "" {
				unit.Weights[i].Reason = "stays dense to meet " + p.Encoding.TargetFlag()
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
	revised.Search.IsMixed = len(upgrades) > 0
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
