package calibrate

import (
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/quant/round"
)

var (
	blockPrefix  = regexp.MustCompile(`^model\.layers\.\d+\.`)
	expertNumber = regexp.MustCompile(`\.experts\.\d+\.`)
)

// figures describes the block for the report. Experts share their lines, or there would be tens of thousands.
func (b *block) figures() report.CalibratedLayer {
	layer := report.CalibratedLayer{
		Layer: b.layer, Linears: []report.CalibratedLinear{}, GradientsNotFinite: b.gradientsNotFinite, Tuning: b.tuning,
	}
	count := func(counter *int, kept bool) {
		if kept {
			*counter++
		}
	}
	for _, mapping := range b.mappings {
		for _, p := range b.quantizedOf(mapping) {
			name := blockPrefix.ReplaceAllString(strings.TrimSuffix(p.Name, codec.WeightSuffix), "")
			name = expertNumber.ReplaceAllString(name, ".experts.*.")
			i := slices.IndexFunc(layer.Linears, func(line report.CalibratedLinear) bool { return line.Module == name })
			if i < 0 {
				i = len(layer.Linears)
				layer.Linears = append(layer.Linears, report.CalibratedLinear{Module: name})
			}
			line := &layer.Linears[i]
			line.Count++
			count(&line.Scales, p.kept.Scales)
			count(&line.Range, p.kept.Range)
			count(&line.Feedback, p.kept.Feedback)
			count(&line.Fisher, p.kept.Fisher)
			line.Error += (relativeError(p.errors.Final, p.errors.Signal) - line.Error) / float64(line.Count)
			line.PlainError += (relativeError(p.errors.Plain, p.errors.Signal) - line.PlainError) / float64(line.Count)
		}
	}
	if len(b.expertTokens) > 0 {
		b.describeExperts(&layer)
	}
	return layer
}

func (b *block) describeExperts(layer *report.CalibratedLayer) {
	layer.ExpertTokens = make([]int, b.model.Experts().Count)
	for expert := range layer.ExpertTokens {
		tokens, isQuantized := b.expertTokens[expert]
		layer.ExpertTokens[expert] = tokens
		if isQuantized && tokens < round.MinTokens {
			layer.ColdExperts = append(layer.ColdExperts, expert)
			layer.Fallback = "plain rounding"
		}
	}
	if len(layer.ColdExperts) > 0 && b.stages.Range {
		layer.Fallback = "range search on the weight alone"
	}
}
