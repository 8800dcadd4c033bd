package forward

import (
	"math"
	"slices"

	"github.com/requant-project/requant/formats/report"
)

// predictions are both models' results on a run of positions.
type predictions struct {
	targets     []int32
	divergences []float32
	losses      [2][]float32
	favourites  [2][]int32
}

// tally gathers the figures in F64, token by token in the order of the text.
type tally struct {
	layerSquares []float64
	divergences  []float32
	agreed       int
	predicted    int
	losses       [2]float64
}

func newTally(layers int) *tally { return &tally{layerSquares: make([]float64, layers)} }

// addHidden takes each token's squared length in the source, and its squared error.
func (t *tally) addHidden(layer int, sizes, errors []float32) {
	for token, size := range sizes {
		switch {
		case size > 0:
			t.layerSquares[layer] += float64(errors[token]) / float64(size)
		case errors[token] > 0:
			t.layerSquares[layer]++ // something in place of nothing is wholly wrong
		}
	}
}

func (t *tally) addPredictions(p predictions) {
	for i, target := range p.targets {
		t.divergences = append(t.divergences, max(p.divergences[i], 0)) // rounding can dip below zero
		if p.favourites[Source][i] == p.favourites[Candidate][i] {
			t.agreed++
		}
		if target != noTarget {
			t.predicted++
			t.losses[Source] += float64(p.losses[Source][i])
			t.losses[Candidate] += float64(p.losses[Candidate][i])
		}
	}
}

func (t *tally) report(windows [][]int32) *report.Forward {
	tokens := float64(len(t.divergences))
	perplexity := func(side Side) float64 {
		return min(math.Exp(t.losses[side]/float64(t.predicted)), math.MaxFloat64)
	}
	sorted := slices.Sorted(slices.Values(t.divergences))
	result := &report.Forward{
		Tokens:              len(t.divergences),
		Windows:             len(windows),
		KLMean:              sum(t.divergences) / tokens,
		KLStandardError:     standardError(clusters(t.divergences, windows)),
		KLP99:               quantile(sorted, 0.99),
		KLMax:               quantile(sorted, 1),
		Top1Agreement:       float64(t.agreed) / tokens,
		PerplexitySource:    perplexity(Source),
		PerplexityCandidate: perplexity(Candidate),
	}
	for _, squares := range t.layerSquares {
		result.LayerErrors = append(result.LayerErrors, math.Sqrt(squares/tokens))
	}
	return result
}

// clusters groups the tokens' values into runs that can be taken as independent. Tokens of one
// window share a topic and a context, so the window is the unit. A lone window has to be cut into
// stretches, which says how much that text varies but not how much another would differ.
func clusters(values []float32, windows [][]int32) [][]float32 {
	const stretches = 8
	if len(windows) == 1 {
		return slices.Collect(slices.Chunk(values, (len(values)+stretches-1)/stretches))
	}
	runs := make([][]float32, len(windows))
	for i, window := range windows {
		runs[i], values = values[:len(window)], values[len(window):]
	}
	return runs
}

// standardError is the cluster-robust standard error of the mean of all values in two or more runs.
func standardError(runs [][]float32) float64 {
	var total, count, squares float64
	for _, run := range runs {
		total += sum(run)
		count += float64(len(run))
	}
	for _, run := range runs {
		excess := sum(run) - total/count*float64(len(run))
		squares += excess * excess
	}
	return math.Sqrt(squares*float64(len(runs))/float64(len(runs)-1)) / count
}

// quantile interpolates between neighbours, as NumPy does.
func quantile(sorted []float32, share float64) float64 {
	whole, fraction := math.Modf(share * float64(len(sorted)-1))
	below, above := float64(sorted[int(whole)]), float64(sorted[min(int(whole)+1, len(sorted)-1)])
	return below + fraction*(above-below)
}

func sum(values []float32) (total float64) {
	for _, value := range values {
		total += float64(value)
	}
	return total
}
