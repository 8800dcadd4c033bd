package validate

import (
	"context"
	"regexp"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/stream"
)

// CompareModels compares every weight of two checkpoints that any tool may have written.
func CompareModels(ctx context.Context, source, candidate *codec.Model, progress stream.Progress) (*Comparison, error) {
	source, candidate = model.PerExpert(source), view.NamedLike(model.PerExpert(candidate), source)
	source = view.Conv1DLike(source, candidate)
	comparison := &Comparison{}
	pairs, err := pairUp(source, candidate, comparison)
	if err != nil {
		return nil, err
	}
	verdicts, err := judgeEach(ctx, pairs, progress.Part(0, 2))
	if err == nil && isCalibrated(pairs, verdicts) {
		comparison.Notes, err = retry(ctx, source, pairs, verdicts, progress.Part(1, 2))
	}
	if err != nil {
		return nil, err
	}
	progress(1, 1)
	comparison.count(verdicts)
	return comparison, nil
}

// pairUp fails the weights that only one side has.
func pairUp(source, candidate *codec.Model, comparison *Comparison) (pairs []Pair, err error) {
	for _, weight := range source.Weights() {
		if twin, found := counterpart(candidate, weight.Name); found {
			pairs = append(pairs, Pair{weight, twin})
			continue
		}
		idle := isDerived(weight)
		if source.MayBeSpareBias(weight) {
			if idle, err = isZeroBias(weight); err != nil {
				return nil, err
			}
		}
		if !idle {
			comparison.Fail(weight.Name + " is missing from the candidate")
		}
	}
	for _, weight := range candidate.Weights() {
		if _, paired := source.Weight(weight.Name); paired || isDerived(weight) {
			continue
		}
		if twin, found := counterpart(source, weight.Name); found {
			pairs = append(pairs, Pair{twin, weight})
			continue
		}
		idle, err := isZeroBias(weight)
		if err != nil {
			return nil, err
		}
		if !idle {
			comparison.Fail(weight.Name + " is not in the source")
		}
	}
	return pairs, nil
}

// isZeroBias tells the biases that AutoGPTQ gives layers that have none.
func isZeroBias(weight *codec.Weight) (isZero bool, err error) {
	if !strings.HasSuffix(weight.Name, ".bias") || len(weight.Shape) != 1 {
		return false, nil
	}
	return weight.IsZero()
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
	if side.IsBare() {
		return side.Weight(strings.TrimPrefix(model.EmbeddingName, codec.BasePrefix))
	}
	return side.Weight(model.EmbeddingName)
}

// isDerived reports whether loaders recompute a tensor from the config, so that some tools drop it.
func isDerived(weight *codec.Weight) bool {
	isCausalMask := len(weight.Shape) == 4 && causalMask.MatchString(weight.Name)
	return isCausalMask || derivedBuffer.MatchString(weight.Name)
}

var (
	derivedBuffer = regexp.MustCompile(`\.(inv_freq|masked_bias|position_ids)$`)
	causalMask    = regexp.MustCompile(`\.(attn|attention)\.bias$`)
)
