package codec

import "strings"

// The ends of the names of a module's parameters.
const (
	WeightSuffix = ".weight"
	BiasSuffix   = ".bias"
)

// BasePrefix is what a model with a head puts before the names of its base model's weights.
const BasePrefix = "model."

// MayBeSpareBias reports whether a weight is a bias that the tool which quantized its layer may have added.
func (m *Model) MayBeSpareBias(w *Weight) bool {
	module, isBias := strings.CutSuffix(w.Name, BiasSuffix)
	if !isBias {
		return false
	}
	matrix, found := m.byName[module+WeightSuffix]
	return found && matrix.Traits().SpareBias
}
