package htmlreport

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"html"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/report/htmlreport/sample"
)

func marshal(t testing.TB, verdict *report.Report, tensors []report.Tensor) string {
	t.Helper()
	page, err := Marshal(verdict, tensors)
	if err != nil {
		t.Fatal(err)
	}
	return string(page)
}

func between(text, start, end string) string {
	_, text, _ = strings.Cut(text, start)
	text, _, _ = strings.Cut(text, end)
	return text
}

const tableStart = `<script type="application/json">`

func TestPageIsSelfContained(t *testing.T) {
	verdict, tensors := sample.Result(4, 4)
	page := marshal(t, verdict, tensors)
	policy := html.UnescapeString(between(page, `Content-Security-Policy" content="`, `"`))
	for _, inline := range []string{between(page, "<style>", "</style>"),
		between(page, `<script type="module">`, "</script>")} {
		if sum := sha256.Sum256([]byte(inline)); !strings.Contains(policy, base64.StdEncoding.EncodeToString(sum[:])) {
			t.Errorf("the policy %q would block %.40q", policy, inline)
		}
	}
	if found := regexp.MustCompile(` (src|style)=|href="[^d]|url\(|@import|unsafe-`).FindString(page); found != "" {
		t.Errorf("the page has %q", found)
	}
}

func TestNoSnippetForALoaderThatFails(t *testing.T) {
	verdict, tensors := sample.Result(4, 4)
	for loader, code := range map[string]string{report.VLLM: "vllm serve", report.Transformers: "from_pretrained"} {
		for _, failing := range []string{report.VLLM, report.Transformers} {
			verdict.NotLoadedBy = []string{failing}
			if isOffered := strings.Contains(marshal(t, verdict, tensors), code); isOffered == (loader == failing) {
				t.Errorf("where %s fails, %q is offered: %v", failing, code, isOffered)
			}
		}
	}
}

func TestTextFromACheckpointStaysText(t *testing.T) {
	const hostile = `</script><!--<img/onerror='x'>"`
	verdict, tensors := sample.Result(2, 0)
	verdict.Source.Name, verdict.Candidate.Name = hostile, hostile
	verdict.Candidate.Format, verdict.Weights.Worst = hostile, hostile
	verdict.Notes, verdict.Failures, verdict.GradientCheck.Reason = []string{hostile}, []string{hostile}, hostile
	verdict.LeftOut = []report.LeftOut{{Name: hostile, Reason: hostile}}
	tensors[0].Name, tensors[0].Format = "model.layers.0."+hostile, hostile
	result := Result{Report: verdict, Tensors: tensors}
	comparison, err := Comparison(result, Result{Report: verdict, NoTensors: hostile})
	if err != nil {
		t.Fatal(err)
	}
	passed := marshal(t, verdict, tensors)
	verdict.Passed = false
	for _, page := range []string{passed, marshal(t, verdict, tensors), string(comparison)} {
		if strings.Contains(page, "<img") || !strings.Contains(page, "&lt;img") {
			t.Errorf("a name is markup, or missing: %q", between(page, "<img", "\n"))
		}
	}
	var table struct{ Name []string }
	if err := json.Unmarshal([]byte(between(passed, tableStart, "</script>")), &table); err != nil ||
		table.Name[0] != tensors[0].Name {
		t.Errorf("the table holds %q, %v", table.Name, err)
	}
}

func TestPageStaysSmall(t *testing.T) {
	deepest, large := sample.Result(126, 256)
	small, scattered := sample.Result(2, 0)
	for i := range 20_000 {
		scattered = append(scattered,
			report.Tensor{Name: fmt.Sprintf("model.layers.%d.p%d.weight", i*1e9, i), Elements: 1, RelativeError: 0.1})
	}
	for _, page := range []string{marshal(t, deepest, large), marshal(t, small, scattered)} {
		if size := len(page) - len(between(page, tableStart, "</script>")); size > 200_000 {
			t.Errorf("the page has %d bytes besides its table", size)
		}
	}
}

// A page is on every job's path, so no figure may keep it from being written.
func TestOddFiguresStillRender(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	odd := []float64{0, 1, -1, 5e-324, 1e-300, 1e300, math.MaxFloat64, math.Inf(1), math.NaN()}
	for round := range 150 {
		pick := func() float64 { return odd[random.IntN(len(odd))] }
		verdict, tensors := sample.Result(1+round%3, round%2*3)
		verdict.KLMean, verdict.KLStandardError = pick(), pick()
		verdict.PerplexitySource, verdict.PerplexityCandidate = pick(), pick()
		for i := range verdict.LayerErrors {
			verdict.LayerErrors[i], verdict.GradientCheck.Blocks[i].Cosine = pick(), pick()
			tensors[i].RelativeError, tensors[i].MaxError = pick(), pick()
		}
		switch round % 10 {
		case 0:
			verdict.Forward, verdict.GradientCheck, tensors = nil, nil, nil
		case 1:
			verdict.KLHistogram, verdict.Routing.Layers[0].Tokens, verdict.GradientCheck = report.Histogram{}, []int{0,
				0}, &report.GradientCheck{}
		}
		marshal(t, verdict, tensors)
		other, rows := sample.Result(2, 0)
		if _, err := Comparison(Result{Report: verdict, Tensors: tensors}, Result{Report: other, Tensors: rows}); err != nil {
			t.Fatal(err)
		}
	}
}

func TestWeightMap(t *testing.T) {
	stack := largestStack([]report.Tensor{
		{Name: "vision.blocks.0.fc.weight", Elements: 5, RelativeError: 0.9},
		{Name: "lm_head.weight", Elements: 500, RelativeError: 0.9},
		{Name: "model.layers.10.mlp.experts.0.up_proj.weight", Elements: 10, RelativeError: 0.4},
		{Name: "model.layers.10.mlp.experts.1.up_proj.weight", Elements: 30, RelativeError: 0.2},
		{Name: "model.layers.2.self_attn.q_proj.weight", Elements: 10, RelativeError: 0.1},
		{Name: "model.layers.2.input_layernorm.weight", Elements: 10, RelativeError: 1e-7},
		{Name: "model.layers.2.mlp.gate.weight", Elements: 10},
	})
	want := &heatMap{Layers: []int{2, 10}, Low: "10%", High: "40%", Blank: "unchanged", Rows: []heatRow{
		{"self_attn.q_proj", []heatCell{{0.1, "10%", 1}, {}}},
		{"mlp.experts.*.up_proj", []heatCell{{}, {0.4, "40%", shades}}},
	}}
	if diff := cmp.Diff(want, weightMaps(stack)[0], cmp.AllowUnexported(heatCell{})); diff != "" {
		t.Error(diff)
	}
	if got := stack.byLayer(); len(got) != 11 || !(math.Abs(got[10]-math.Sqrt(0.07)) < 1e-12) {
		t.Errorf("the layers' errors are %v", got)
	}
}

func TestExpertLoad(t *testing.T) {
	load := newExpertLoad(&report.Routing{Layers: []report.LayerRouting{{Layer: 3, Tokens: []int{6, 0, 1, 1}}}})
	var got []string
	for _, row := range load.Map.Rows {
		got = append(got, row.Cells[0].Text)
	}
	if !slices.Equal(got, []string{"3×", "", "0.5×", "0.5×"}) || load.Unused != 1 || load.Total != 4 {
		t.Errorf("the loads are %q, with %d of %d unused", got, load.Unused, load.Total)
	}
}

func TestCalibrationSumsOverLayers(t *testing.T) {
	view := newCalibrationView(&report.Calibration{Stages: []string{"scales"}, Layers: []report.CalibratedLayer{
		{Layer: 0},
		{Layer: 1, Linears: []report.CalibratedLinear{{Module: "up", Count: 1, Scales: 1, Error: 0.1, PlainError: 0.5}}},
		{Layer: 2, Linears: []report.CalibratedLinear{{Module: "up", Count: 3, Range: 3, Fisher: 2, Error: 0.3, PlainError: 0.5}},
			ExpertTokens: []int{9, 0, 9}, ColdExperts: []int{1}},
	}})
	want := []string{"25%", "75%", "0%", "50%", "50%", "25%", "−50%"}
	if got := view.Projections[0].Cells(); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if view.Cold != 1 || view.Experts != 3 || !slices.Equal(view.Chart.labels, []string{"1", "2"}) {
		t.Errorf("%d of %d experts are cold, and the chart has the layers %q", view.Cold, view.Experts, view.Chart.labels)
	}
}

func TestAxisFitsItsValues(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 1000 {
		scale := math.Pow(10, 12*random.Float64()-9)
		values := []float64{scale * random.Float64(), scale}
		a := newAxis(values, false)
		if top := a.step * float64(a.steps); a.first != 0 || !(top >= scale*(1-1e-12) && top < 1.6*scale) {
			t.Fatalf("%+v is the axis for %v", a, values)
		}
	}
}

func TestConclusion(t *testing.T) {
	for _, c := range []struct {
		a, b float64
		want string
	}{{0.1, 0.11, "within the error bars"}, {0.1, 0.2, "A is closer to its source: its KL is 50% lower"}, {0.4, 0.1,
		"B is closer to its source: its KL is 75% lower"}} {
		if got := conclude(&report.Forward{KLMean: c.a, KLStandardError: 0.004},
			&report.Forward{KLMean: c.b, KLStandardError: 0.004}); !strings.Contains(got, c.want) {
			t.Errorf("%v against %v: %s", c.a, c.b, got)
		}
	}
}

func BenchmarkMarshal(b *testing.B) {
	for _, size := range [][2]int{{32, 0}, {118, 256}} {
		verdict, tensors := sample.Result(size[0], size[1])
		b.Run(fmt.Sprintf("%d tensors", len(tensors)), func(b *testing.B) {
			for b.Loop() {
				b.ReportMetric(float64(len(marshal(b, verdict, tensors))), "page-bytes")
			}
		})
	}
}
