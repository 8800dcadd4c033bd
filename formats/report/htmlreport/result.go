package htmlreport

import (
	"encoding/json"
	"fmt"
	"html/template"
	"slices"
	"strconv"
	"strings"

	"github.com/kballard/go-shellquote"

	"github.com/requant-project/requant/formats/report"
)

type resultView struct {
	Result
	Metrics          []metric
	WeightMap        *heatMap
	Depth, Spread    *chart
	Cosines, Adapter *chart
	Experts          *expertLoad
	Calibrated       *calibrationView
	Searched         *searchView
}

// metric is a headline figure.
type metric struct {
	Name, Value, Margin, Detail, Reading string
	Gauge                                gauge
}

func newResultView(result Result) *resultView {
	view := &resultView{
		Result: result, Calibrated: newCalibrationView(result.Calibration), Searched: newSearchView(result.Search),
	}
	if grids := weightMaps(largestStack(result.Tensors)); grids != nil {
		view.WeightMap = grids[0]
	}
	if forward := result.Forward; forward != nil {
		view.Metrics = metrics(forward, result.Limits)
		view.Depth, view.Spread, view.Experts = depth(forward), distribution(forward), newExpertLoad(forward.Routing)
	}
	if check := result.GradientCheck; check != nil {
		var cosines []float64
		for _, block := range check.Blocks {
			cosines = append(cosines, block.Cosine)
		}
		precise := func(value float64) string { return significant(value, 4) }
		view.Cosines = lines("Cosine between the two models' gradients by layer", "Layer", precise,
			cosines).omittingZero()
		view.Adapter = lines("Loss of the adapter by step", "Step", precise, check.AdapterLoss).omittingZero()
	}
	return view
}

func depth(forwards ...*report.Forward) *chart {
	var series [][]float64
	for _, forward := range forwards {
		series = append(series, forward.LayerErrors)
	}
	return lines("Error of the hidden state by layer", "Layer", percent, series...)
}

func metrics(f *report.Forward, limits report.Limits) []metric {
	kl, top1 := estimate{f.KLMean, f.KLStandardError}, estimate{f.Top1Agreement, f.Top1StandardError}
	before := estimate{f.PerplexitySource, f.PerplexitySourceStandardError}
	after := estimate{f.PerplexityCandidate, f.PerplexityCandidateStandardError}
	low := min(before.value-before.margin(), after.value-after.margin())
	high := max(before.value+before.margin(), after.value+after.margin())
	return []metric{{
		Name: "KL divergence", Value: number(kl.value), Margin: significant(kl.margin(), 2),
		Detail: "nats per token; the limit is " + number(limits.KL),
		Gauge:  newGauge(0, roundUp(kl.value+kl.margin()), number, kl),
		Reading: "How far the predictions moved from the source's. 0 is identical. " +
			"It is the best figure for ranking conversions of one model.",
	}, {
		Name: "Top-1 agreement", Value: percent(top1.value), Margin: significant(100*top1.margin(), 2) + "%",
		Detail: "of tokens", Gauge: newGauge(0, 1, percent, top1),
		Reading: "How often both models favour the same next token. Higher is better. " +
			"Near-ties flip easily, so a good conversion is below 100% too.",
	}, {
		Name: "Perplexity", Value: significant(after.value, 4), Margin: significant(after.margin(), 2),
		Detail: fmt.Sprintf("%s; the source has %s ± %s",
			change(before.value, after.value), significant(before.value, 4), significant(before.margin(), 2)),
		Gauge: newGauge(max(0, 0.95*low), 1.05*high, number, before, after),
		Reading: "How surprised the model is by the text. Lower is better. " +
			"Both bars move together with the text, so the change is surer than their overlap suggests.",
	}}
}

// WorstLayerError is the largest error of the hidden state.
func (v *resultView) WorstLayerError() float64 {
	return slices.Max(append([]float64{0}, v.LayerErrors...))
}

// Shrinkage says how the size changed.
func (v *resultView) Shrinkage() string {
	return change(float64(v.Source.Bytes), float64(v.Candidate.Bytes))
}

// TableData is the tensor table by column, as the script reads it. encoding/json escapes whatever could end a
// script element.
func (v *resultView) TableData() (template.JS, error) {
	var table struct {
		Name     []string `json:"name"`
		From     []string `json:"from"`
		To       []string `json:"to"`
		Elements []int64  `json:"elements"`
		Bytes    []int64  `json:"bytes"`
		Relative figures  `json:"relative"`
		Largest  figures  `json:"largest"`
	}
	for _, row := range v.Tensors {
		table.Name = append(table.Name, row.Name)
		table.From, table.To = append(table.From, row.SourceFormat), append(table.To, row.Format)
		table.Elements, table.Bytes = append(table.Elements, row.Elements), append(table.Bytes, row.Bytes)
		table.Relative, table.Largest = append(table.Relative, row.RelativeError), append(table.Largest, row.MaxError)
	}
	data, err := json.Marshal(table)
	return template.JS(data), err
}

// figures are saved with the digits that a page needs, and null for one that is not finite.
type figures []float64

func (f figures) MarshalJSON() ([]byte, error) {
	texts := make([]string, len(f))
	for i, value := range f {
		texts[i] = "null"
		if isFinite(value) {
			texts[i] = strconv.FormatFloat(value, 'g', 4, 64)
		}
	}
	return []byte("[" + strings.Join(texts, ",") + "]"), nil
}

// snippet is code that loads the candidate.
type snippet struct{ Tool, Code string }

const transformersSnippet = `# pip install %s
from transformers import AutoModelForCausalLM, AutoTokenizer

path = %q
tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoModelForCausalLM.from_pretrained(
    path, dtype="auto", device_map="auto"
)`

// Snippets load the candidate in transformers and in vLLM, unless the report says that they cannot.
func (v *resultView) Snippets() []snippet {
	packages, server := "transformers accelerate", "vllm"
	switch format := v.Candidate.Format; {
	case format == "nf4":
		packages, server = packages+" bitsandbytes", "vllm  # from 0.28, also vllm-bnb-plugin"
	case format == "awq-gemm", format == "gptq":
		packages += " gptqmodel"
	case !slices.Contains([]string{"bf16", "f16", "f32"}, format):
		packages += " compressed-tensors"
	}
	snippets := []snippet{
		{report.Transformers, fmt.Sprintf(transformersSnippet, packages, v.Location)},
		{report.VLLM, fmt.Sprintf("pip install %s\n%s", server, shellquote.Join("vllm", "serve", v.Location))},
	}
	return slices.DeleteFunc(snippets, func(s snippet) bool { return slices.Contains(v.NotLoadedBy, s.Tool) })
}
