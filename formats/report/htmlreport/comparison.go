package htmlreport

import (
	"fmt"
	"math"
	"strconv"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
)

type comparisonView struct {
	Sides [2]side
	// Conclusion says which side is closer to its source, and Cautions what makes the comparison unfair.
	Conclusion             string
	Cautions               []string
	Figures, Layers        []comparedRow
	Depth, Spread, Weights *chart
}

type side struct {
	Result
	Letter    string
	Series    int
	WeightMap *heatMap
}

type comparedRow struct {
	Name  string
	Cells []string
}

const missing = "–"

func newComparisonView(a, b Result) *comparisonView {
	view := &comparisonView{Sides: [2]side{{Result: a, Letter: "A", Series: 1}, {Result: b, Letter: "B", Series: 2}}}
	if a.Source.Name != b.Source.Name || a.Source.Parameters != b.Source.Parameters ||
		a.Source.Format != b.Source.Format {
		view.caution("The two have different sources. Each figure measures the distance from its own source.")
	}
	view.addFigures(a, b)
	var hidden, weights [2][]float64
	if a.Forward != nil && b.Forward != nil {
		view.Conclusion = conclude(a.Forward, b.Forward)
		view.Depth, view.Spread = depth(a.Forward, b.Forward), distribution(a.Forward, b.Forward)
		hidden = [2][]float64{a.LayerErrors, b.LayerErrors}
		// The same source has the same perplexity on the same text, up to rounding on another device.
		otherText := a.Tokens != b.Tokens || math.Abs(a.PerplexitySource-b.PerplexitySource) > 0.01*a.PerplexitySource
		if len(view.Cautions) == 0 && otherText {
			view.caution("The two were measured on different text, so part of any difference comes from the text.")
		}
	} else {
		view.caution("Predictions cannot be compared, as the forward pass did not run for both.")
	}
	stacks := []*stackErrors{largestStack(a.Tensors), largestStack(b.Tensors)}
	for i, grid := range weightMaps(stacks...) {
		if view.Sides[i].NoTensors == "" {
			view.Sides[i].WeightMap, weights[i] = grid, stacks[i].byLayer()
		}
	}
	if len(weights[0]) > 0 && len(weights[1]) > 0 {
		view.Weights = lines("Error of the weights by layer", "Layer", percent, weights[:]...)
	}
	for layer := range max(len(hidden[0]), len(hidden[1]), len(weights[0]), len(weights[1])) {
		cells := append(compareAt(hidden, layer), compareAt(weights, layer)...)
		view.Layers = append(view.Layers, comparedRow{strconv.Itoa(layer), cells})
	}
	return view
}

func (v *comparisonView) caution(text string) { v.Cautions = append(v.Cautions, text) }

func conclude(a, b *report.Forward) string {
	difference := estimate{a.KLMean - b.KLMean, math.Hypot(a.KLStandardError, b.KLStandardError)}
	if math.Abs(difference.value) <= difference.margin() {
		return "The difference in KL is within the error bars: this text does not tell A and B apart."
	}
	closer, further := "A", "B"
	if b.KLMean < a.KLMean {
		closer, further, a, b = further, closer, b, a
	}
	return fmt.Sprintf("%s is closer to its source: its KL is %s lower than %s's.",
		closer, percent(1-a.KLMean/b.KLMean), further)
}

func compareAt(values [2][]float64, layer int) []string {
	cells := []string{missing, missing, missing}
	for i, series := range values {
		if layer < len(series) {
			cells[i] = percent(series[layer])
		}
	}
	if layer < min(len(values[0]), len(values[1])) {
		cells[2] = change(values[0][layer], values[1][layer])
	}
	return cells
}

func (v *comparisonView) addFigures(a, b Result) {
	add := func(name string, format func(float64) string, figure func(Result) estimate, has func(Result) bool) {
		row := comparedRow{name, []string{missing, missing, missing}}
		for i, result := range []Result{a, b} {
			if !has(result) {
				continue
			}
			e := figure(result)
			row.Cells[i] = format(e.value)
			if e.standardError > 0 {
				row.Cells[i] += " ± " + format(roundMargin(e.margin()))
			}
		}
		if has(a) && has(b) {
			row.Cells[2] = change(figure(a).value, figure(b).value)
		}
		v.Figures = append(v.Figures, row)
	}
	written := func(r Result) bool { return r.Candidate.Bytes > 0 }
	ran := func(r Result) bool { return r.Forward != nil }
	size := func(bytes float64) string { return job.ByteSize(bytes).String() }
	add("Size", size, func(r Result) estimate { return estimate{value: float64(r.Candidate.Bytes)} }, written)
	add("Bits per weight", number, func(r Result) estimate {
		return estimate{value: r.Candidate.BitsPerWeight()}
	}, written)
	add("KL divergence", number, func(r Result) estimate { return estimate{r.KLMean, r.KLStandardError} }, ran)
	add("KL, 99th percentile", number, func(r Result) estimate { return estimate{value: r.KLP99} }, ran)
	add("Top-1 agreement", percent, func(r Result) estimate {
		return estimate{r.Top1Agreement, r.Top1StandardError}
	}, ran)
	add("Perplexity", number, func(r Result) estimate {
		return estimate{r.PerplexityCandidate, r.PerplexityCandidateStandardError}
	}, ran)
	add("Perplexity of the source", number, func(r Result) estimate {
		return estimate{r.PerplexitySource, r.PerplexitySourceStandardError}
	}, ran)
	add("Largest error of a weight", percent, func(r Result) estimate {
		return estimate{value: r.Weights.WorstRelativeError}
	}, written)
}

func roundMargin(margin float64) float64 {
	rounded, _ := strconv.ParseFloat(significant(margin, 2), 64) // one that overflows is an infinity
	return rounded
}
