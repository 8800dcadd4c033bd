package validate

import (
	"context"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/stream"
)

// CompareModels compares every weight of two checkpoints that any tool may have written.
func CompareModels(ctx context.Context, source, candidate *codec.Model, progress stream.Progress) (report.Weights, error) {
	var findings report.Weights
	var pairs []Pair
	for _, weight := range source.Weights() {
		if twin, found := counterpart(candidate, weight.Name); found {
			pairs = append(pairs, Pair{weight, twin})
		} else if !isDerived(weight.Name) {
			findings.Fail(weight.Name + " is missing from the candidate")
		}
	}
	for _, weight := range candidate.Weights() {
		if _, paired := source.Weight(weight.Name); paired {
			continue
		}
		if twin, found := counterpart(source, weight.Name); found {
			pairs = append(pairs, Pair{twin, weight})
		} else if !isDerived(weight.Name) {
			findings.Fail(weight.Name + " is not in the source")
		}
	}
	comparison, err := CompareWeights(ctx, pairs, progress)
	if err != nil {
		return findings, err
	}
	findings.Add(comparison.Weights)
	return findings, nil
}

// counterpart finds a weight, knowing that a tied head may be stored or left to the embedding.
func counterpart(side *codec.Model, name string) (*codec.Weight, bool) {
	if weight, found := side.Weight(name); found || name != model.HeadName {
		return weight, found
	}
	tied := true
	if _, err := side.Checkpoint.Config.Get("tie_word_embeddings", &tied); err != nil || !tied {
		return nil, false
	}
	return side.Weight(model.EmbeddingName)
}

// isDerived reports whether loaders recompute a tensor from the config, so that some tools drop it.
func isDerived(name string) bool { return strings.HasSuffix(name, ".inv_freq") }
