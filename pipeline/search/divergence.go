package search

import (
	"fmt"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/tensor"
)

// divergence measures the mean KL of the baseline with the source's weights in some modules.
func (m *meter) divergence(dense []plan.Module) (float64, error) {
	isDense, isMixed := map[string]bool{}, map[int]bool{}
	var names []byte
	for _, module := range dense {
		names = fmt.Appendln(names, module.Name)
		for _, linear := range module.Linears {
			isDense[linear.Module], isMixed[linear.Layer] = true, true
		}
	}
	mixed := pass{name: "point-" + plan.Digest(names), cost: 1, start: m.embed}
	mixed.step = func(layer int, hidden *tensor.Tensor) (*tensor.Tensor, error) {
		if !isMixed[layer] {
			return m.forward(model.Place{Model: m.rounded, Layer: layer}, asItIs, hidden)
		}
		rounded, err := m.roundedLinears(layer)
		if err != nil {
			return nil, err
		}
		return m.forward(model.Place{Model: m.source, Layer: layer}, func(linear model.Linear, exact model.Layer) model.Layer {
			if rounded[linear.Module] == nil || isDense[linear.Module] {
				return exact
			}
			return rounded[linear.Module]
		}, hidden)
	}
	return remember(m, mixed.name, func() (float64, error) { return m.meanKL(mixed) })
}

// meanKL ends a pass in the source's head, which no conversion rounds.
func (m *meter) meanKL(candidate pass) (float64, error) {
	got, err := m.run(candidate, m.source.Layers)
	if err != nil {
		return 0, err
	}
	want, err := m.run(m.sourcePass(), m.source.Layers)
	if err != nil {
		return 0, err
	}
	divergences, err := m.inSlices(func(head *model.Head, slice cutter) *tensor.Tensor {
		return head.Forward(slice(want)).Categorical().KL(head.Forward(slice(got)).Categorical())
	})
	if err != nil {
		return 0, err
	}
	kl := divergences.Mean().Item()
	return max(kl, 0), m.requireFinite(kl)
}
