package forward

import (
	"math"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
)

func TestRoutingFigures(t *testing.T) {
	// A large bias decides the choice: experts 0, 1 and 2 in the source, and 0, 1 and 3 in the candidate's last block.
	build := func(third int) Checkpoint {
		c := New(t, Mixture("deepseek_v3", Keys{"num_hidden_layers": 3, "n_routed_experts": 4, "n_group": 1}))
		copy(c.Weights["model.layers.1.mlp.gate.e_score_correction_bias"].Values, []float32{9, 9, 9})
		bias := c.Weights["model.layers.2.mlp.gate.e_score_correction_bias"].Values
		bias[0], bias[1], bias[third] = 9, 9, 9
		return c
	}
	want := &report.Routing{ExpertsPerToken: 3, Agreement: 0.5, Overlap: 5.0 / 6, Layers: []report.LayerRouting{
		{Layer: 1, Agreement: 1, Overlap: 1, Tokens: []int{25, 25, 25, 0}},
		{Layer: 2, Agreement: 0, Overlap: 2.0 / 3, Tokens: []int{25, 25, 0, 25}},
	}}
	for _, limits := range []limits{defaultLimits, {1, 1, 1, 1}, {20, 1, 1, 300}} {
		got := Must(limits.compare(t.Context(), Must(model.OpenPair(Device(t), build(2).Open(t),
			build(3).Fused(t).Open(t)))(t), randomWindows(10, 10, 5), nil))(t)
		if diff := cmp.Diff(want, got.Routing, cmpopts.EquateApprox(1e-12, 0)); diff != "" {
			t.Errorf("limits %v (-want +got):\n%s", limits, diff)
		}
	}
}

func TestAReportOfManyExpertsStaysSmall(t *testing.T) {
	routing := &report.Routing{}
	for layer := range 58 {
		routing.Layers = append(routing.Layers, report.LayerRouting{Layer: layer, Agreement: 1.0 / 3, Overlap: 2.0 / 3,
			Tokens: slices.Repeat([]int{12345}, 256)})
	}
	data := Must((&report.Report{Version: report.Version, Forward: &report.Forward{Routing: routing}}).Marshal())(t)
	if len(data) > 150_000 {
		t.Errorf("the report has %d bytes", len(data))
	}
	if diff := cmp.Diff(routing, Must(report.Parse(data))(t).Routing); diff != "" {
		t.Error(diff)
	}
}

func TestHistogram(t *testing.T) {
	got, want := histogram([]float32{0, 9e-9, 1.1e-8, 1, 1.7, 1.8, 1e9}), make([]int, 40)
	want[0], want[32], want[33], want[39] = 1, 2, 1, 1
	if got.Below != 2 || !slices.Equal(got.Counts, want) || len(got.Edges) != 41 || got.Edges[32] != 1 {
		t.Errorf("got %+v", got)
	}
}

func TestPerplexitysStandardError(t *testing.T) {
	// The windows' mean losses are 1, 2 and 6, with a sample variance of 7.
	value, uncertainty := perplexity([]float32{1, 1, 1, 3, 6, 6}, randomWindows(3, 3, 3))
	if want := math.Exp(3) * math.Sqrt(7.0/3); value != math.Exp(3) || !(math.Abs(uncertainty-want) < 1e-9) {
		t.Errorf("got %v ± %v, want ± %v", value, uncertainty, want)
	}
	if _, uncertainty := perplexity([]float32{2}, randomWindows(2)); uncertainty != 0 {
		t.Errorf("one loss: got ± %v", uncertainty)
	}
}
