package codec

import "maps"

// Overlay returns a view of m in which the weights that top holds replace those of the same names.
// It is valid while both are open, and is not closed itself.
func (m *Model) Overlay(top *Model) *Model {
	view := *m
	view.byName, view.weights = maps.Clone(m.byName), make([]*Weight, len(m.weights))
	maps.Copy(view.byName, top.byName)
	for i, weight := range m.weights {
		view.weights[i] = view.byName[weight.Name]
	}
	return &view
}
