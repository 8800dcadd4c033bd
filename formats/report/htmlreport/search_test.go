package htmlreport

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/report/htmlreport/sample"
)

func searched(chosen *int) *report.Search {
	return &report.Search{TargetKL: 0.05, Tokens: 4096, Chosen: chosen, Dense: []string{"<b>"}, Curve: []report.CurvePoint{
		{Bytes: 1000, KL: 0.1, Measured: true},
		{Bytes: 1100, KL: 0.05, DenseShare: 0.1, MissedKL: 0.0625},
		{Bytes: 1500, KL: 0.03, DenseShare: 0.3},
		{Bytes: 2000, KL: 0.02, DenseShare: 0.5, Measured: true},
	}}
}

func TestCurveIsDrawnToScaleWithItsChoice(t *testing.T) {
	c := sizeAgainstKL(searched(new(2)))
	steps := len(c.labels) - 1
	for share, want := range map[float64]float64{0: 0.1, 0.05: 0.075, 0.1: 0.05, 0.75: 0.025, 1: 0.02} {
		if got := c.series[0][int(math.Round(share*float64(steps)))]; !(math.Abs(got-want) < 1e-9) {
			t.Errorf("at %v of the sizes, the curve is at %v, want %v", share, got, want)
		}
	}
	if at := slices.IndexFunc(c.marks, isFinite); at != steps/2 || c.marks[at] != 0.03 || c.labels[at] != "1.5 kB" {
		t.Errorf("the choice is marked at step %d of %d", at, steps)
	}
}

func TestPageTellsHowASearchEnded(t *testing.T) {
	verdict, tensors := sample.Result(2, 0)
	lone := searched(new(0))
	lone.Curve = lone.Curve[:1]
	for search, want := range map[*report.Search][]string{
		searched(new(2)): {"30.0% of the blocks", "fill:mark", "missed: 0.0625", "about 0.03", "chosen", "&lt;b&gt;"},
		searched(nil):    {"No output with at most half", "<svg"},
		searched(new(9)): {"No output with at most half"},
		lone:             {"one format throughout", "chosen"},
	} {
		verdict.Search = search
		section := between(marshal(t, verdict, tensors), `id="search"`, "</section>")
		for _, text := range want {
			if !strings.Contains(section, text) || strings.Contains(section, " style=") {
				t.Errorf("want %q and no style in %.300s", text, section)
			}
		}
	}
}
