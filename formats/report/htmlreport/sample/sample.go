// Package sample makes up reports of any size, for the tests of pages.
package sample

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/requant-project/requant/formats/report"
)

// Result returns a report that passed, and its tensors. With no experts the model is dense.
func Result(layers, experts int) (*report.Report, []report.Tensor) {
	random := rand.New(rand.NewPCG(1, 2))
	forward := &report.Forward{
		Tokens: 4096, Windows: 8, KLMean: 0.04, KLStandardError: 0.002, KLP99: 0.4, KLMax: 2, Top1Agreement: 0.9,
		Top1StandardError: 0.005,
		PerplexitySource:  8, PerplexitySourceStandardError: 0.4, PerplexityCandidate: 8.4,
		PerplexityCandidateStandardError: 0.4,
		KLHistogram: report.Histogram{
			Edges: []float64{1e-4, 1e-3, 1e-2, 0.1, 1, 10}, Counts: []int{0, 1024, 2048, 1020, 4},
		},
	}
	if experts > 0 {
		forward.Routing = &report.Routing{ExpertsPerToken: 2, Agreement: 0.85, Overlap: 0.95}
	}
	gradient := &report.GradientCheck{
		Passed: true, MaxRelativeError: 2e-5, Tolerance: 0.01, Tokens: 64, AdapterLoss: []float64{2.2, 2, 1.7},
	}
	var tensors []report.Tensor
	for layer := range layers {
		add := func(module string, projections ...string) {
			for _, projection := range projections {
				tensors = append(tensors, report.Tensor{
					Name: fmt.Sprintf("model.layers.%d.%s.%s_proj.weight",
						layer, module, projection), SourceFormat: "bf16", Format: "nf4",
					Elements: 1 << 20, Bytes: 1 << 19, RelativeError: 0.09 + 0.005*random.ExpFloat64(),
					MaxError: random.Float64(),
				})
			}
		}
		add("self_attn", "q", "k", "v", "o")
		if experts == 0 {
			add("mlp", "gate", "up", "down")
		} else {
			routing := report.LayerRouting{Layer: layer, Agreement: 0.8 + 0.1*random.Float64(), Overlap: 0.95}
			for expert := range experts {
				add(fmt.Sprintf("mlp.experts.%d", expert), "gate", "up", "down")
				routing.Tokens = append(routing.Tokens, int(30*random.ExpFloat64()))
			}
			forward.Routing.Layers = append(forward.Routing.Layers, routing)
		}
		forward.LayerErrors = append(forward.LayerErrors, 0.02*math.Sqrt(float64(layer+1)))
		gradient.Blocks = append(gradient.Blocks, report.BlockGradient{
			RelativeError: 1e-5, Cosine: 0.9 + 0.05*random.Float64(),
		})
	}
	return &report.Report{
		Version: report.Version, Passed: true, Run: "made-up", Forward: forward, GradientCheck: gradient,
		Limits:    report.Limits{KL: 1, LayerError: 0.9},
		Source:    report.Checkpoint{Name: "sample", Format: "bf16", Parameters: 8e9, Bytes: 16e9},
		Candidate: report.Checkpoint{Name: "sample-nf4", Format: "nf4", Parameters: 8e9, Bytes: 5e9},
		Weights: report.Weights{
			Checked: len(tensors), Worst: tensors[0].Name, WorstRelativeError: tensors[0].RelativeError,
		},
	}, tensors
}
