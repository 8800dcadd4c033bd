package forward

import (
	"math"
	"slices"

	"github.com/requant-project/requant/formats/report"
)

// tally gathers the figures in F64, token by token in the order of the text.
type tally struct {
	layerSquares []float64
	divergences  []float32
	// agreements are 1 or 0. losses leave out each window's last position, which has no target.
	agreements []float32
	losses     [2][]float32
}

// addHidden takes each token's squared length in the source, and its squared error.
func (t *tally) addHidden(layer int, sizes, errors []float32) {
	for token, size := range sizes {
		switch {
		case size > 0:
			t.layerSquares[layer] += float64(errors[token]) / float64(size)
		case errors[token] > 0:
			t.layerSquares[layer]++ // where the source has zeros, any error counts as 100%
		}
	}
}

func (t *tally) addPredictions(predictions []prediction) {
	for _, p := range predictions {
		t.divergences = append(t.divergences, float32(max(p.divergence(), 0))) // rounding can dip below zero
		var agreement float32
		if p.sides[Source].top == p.sides[Candidate].top {
			agreement = 1
		}
		t.agreements = append(t.agreements, agreement)
		if p.target != noTarget {
			for side := range t.losses {
				t.losses[side] = append(t.losses[side], float32(p.loss(Side(side))))
			}
		}
	}
}

// merge adds the figures of the tokens that follow.
func (t *tally) merge(next *tally) {
	for layer, squares := range next.layerSquares {
		t.layerSquares[layer] += squares
	}
	t.divergences = append(t.divergences, next.divergences...)
	t.agreements = append(t.agreements, next.agreements...)
	for side := range t.losses {
		t.losses[side] = append(t.losses[side], next.losses[side]...)
	}
}

func (c *comparison) layerErrors() (errors []float64) {
	for _, squares := range c.tally.layerSquares {
		errors = append(errors, math.Sqrt(squares/float64(c.total)))
	}
	return errors
}

func (c *comparison) report(windows [][]int32) *report.Forward {
	t := c.tally
	tokens := float64(len(t.divergences))
	sorted := slices.Sorted(slices.Values(t.divergences))
	result := &report.Forward{
		Tokens:            len(t.divergences),
		Windows:           len(windows),
		KLMean:            sum(t.divergences) / tokens,
		KLStandardError:   standardError(clusters(t.divergences, windows, 0)),
		KLP99:             quantile(sorted, 0.99),
		KLMax:             quantile(sorted, 1),
		KLHistogram:       histogram(sorted),
		Top1Agreement:     sum(t.agreements) / tokens,
		Top1StandardError: standardError(clusters(t.agreements, windows, 0)),
		LayerErrors:       c.layerErrors(),
		Routing:           routingReport(c.models[Source].Spec, c.routing),
		F16Peak:           c.peaks[Candidate].report(),
	}
	result.PerplexitySource, result.PerplexitySourceStandardError = perplexity(t.losses[Source], windows)
	result.PerplexityCandidate, result.PerplexityCandidateStandardError = perplexity(t.losses[Candidate], windows)
	return result
}

// perplexity takes its standard error from that of the mean loss, by the delta method.
func perplexity(losses []float32, windows [][]int32) (value, uncertainty float64) {
	value = min(math.Exp(sum(losses)/float64(len(losses))), math.MaxFloat64)
	return value, min(value*standardError(clusters(losses, windows, 1)), math.MaxFloat64)
}

// The histogram's bins are the same in every report. They run from 1e-8, below which
// F32 gives only noise, to 1e2; anything larger goes in the last.
const (
	lowestDecade, highestDecade = -8, 2
	binsPerDecade               = 4
)

func histogram(sorted []float32) report.Histogram {
	const bins = (highestDecade - lowestDecade) * binsPerDecade
	h := report.Histogram{Edges: make([]float64, bins+1), Counts: make([]int, bins)}
	for i := range h.Edges {
		h.Edges[i] = math.Pow(10, lowestDecade+float64(i)/binsPerDecade)
	}
	bin := -1
	for _, value := range sorted {
		for bin+1 < bins && float64(value) >= h.Edges[bin+1] {
			bin++
		}
		if bin < 0 {
			h.Below++
		} else {
			h.Counts[bin]++
		}
	}
	return h
}

// clusters groups the tokens' values into runs that can be taken as independent. Tokens of one window share
// a topic and a context, so each window is a run. A lone window has to be cut up, which says how much that text
// varies but not how much another would differ. The last unscored positions of each window have no value.
func clusters(values []float32, windows [][]int32, unscored int) [][]float32 {
	const chunks = 8
	if len(windows) == 1 {
		return slices.Collect(slices.Chunk(values, (len(values)+chunks-1)/chunks))
	}
	runs := make([][]float32, len(windows))
	for i, window := range windows {
		runs[i], values = values[:len(window)-unscored], values[len(window)-unscored:]
	}
	return runs
}

// standardError is the cluster-robust standard error of the mean of all values in the runs.
// One run shows no spread, and gives zero.
func standardError(runs [][]float32) float64 {
	if len(runs) < 2 {
		return 0
	}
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
