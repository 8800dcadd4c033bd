package forward

import (
	"slices"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

// routingTally counts how the two models route in one block.
type routingTally struct {
	tokens, agreed, sharedChoices int
	perExpert                     []int
}

// newRoutingTallies has an entry for each layer. It is nil unless the two models' routing can be compared there.
func newRoutingTallies(source, candidate *model.Spec) []*routingTally {
	tallies := make([]*routingTally, source.Layers)
	ours, theirs := source.Experts(), candidate.Experts()
	for layer := range tallies {
		areSparse := source.IsSparse(layer) && candidate.IsSparse(layer)
		if areSparse && ours.Count == theirs.Count && ours.Rule.PerToken == theirs.Rule.PerToken {
			tallies[layer] = &routingTally{perExpert: make([]int, ours.Count)}
		}
	}
	return tallies
}

func (t *routingTally) add(routings [2]*tensor.Routing) {
	for token := range routings[Source].Tokens() {
		chosen, shared := routings[Candidate].ExpertsOf(token), 0
		for _, expert := range chosen {
			t.perExpert[expert]++
			if slices.Contains(routings[Source].ExpertsOf(token), expert) {
				shared++
			}
		}
		t.tokens++
		t.sharedChoices += shared
		if shared == len(chosen) {
			t.agreed++
		}
	}
}

// merge adds another device's counts. Both are nil or neither.
func (t *routingTally) merge(other *routingTally) {
	if t == nil {
		return
	}
	t.tokens, t.agreed, t.sharedChoices = t.tokens+other.tokens, t.agreed+other.agreed, t.sharedChoices+other.sharedChoices
	for expert, tokens := range other.perExpert {
		t.perExpert[expert] += tokens
	}
}

func routingReport(spec *model.Spec, tallies []*routingTally) *report.Routing {
	var result report.Routing
	for layer, t := range tallies {
		if t == nil {
			continue
		}
		result.ExpertsPerToken = spec.Experts().Rule.PerToken
		figures := report.LayerRouting{
			Layer: layer, Tokens: t.perExpert,
			Agreement: float64(t.agreed) / float64(t.tokens),
			Overlap:   float64(t.sharedChoices) / float64(t.tokens*result.ExpertsPerToken),
		}
		result.Layers = append(result.Layers, figures)
		result.Agreement += figures.Agreement
		result.Overlap += figures.Overlap
	}
	if result.Layers == nil {
		return nil
	}
	result.Agreement /= float64(len(result.Layers))
	result.Overlap /= float64(len(result.Layers))
	return &result
}
