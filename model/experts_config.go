package model

import (
	"cmp"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// maxExperts bounds the experts of all layers together. The largest models have some 25,000.
const maxExperts = 1 << 18

// Experts holds the settings of a mixture of experts.
type Experts struct {
	// Count is the number of routed experts in a layer, and Intermediate the width of each.
	Count, Intermediate int
	// Shared is how many more experts every token goes to. They are stored as one MLP.
	Shared int
	Rule   tensor.RoutingRule
	// ChoiceBias says that the router has a bias, which sways the choice but not the weights.
	ChoiceBias bool
	// Sparse says for each layer whether it has experts in place of the MLP.
	Sparse []bool

	module      string
	projections projections
}

// IsSparse reports whether a layer has experts.
func (c *Config) IsSparse(layer int) bool { return c.Experts != nil && c.Experts.Sparse[layer] }

func (c *Config) layersWhere(holds func(layer int) bool) []bool {
	layers := make([]bool, c.Layers)
	for layer := range layers {
		layers[layer] = holds(layer)
	}
	return layers
}

// expertCount reads the number of experts, which transformers 4 and 5 may save under different keys.
func (file *configFile) expertCount(fallback int, key, alias string) int {
	count := valueOf(file, key, valueOf(file, alias, fallback))
	if other := valueOf(file, alias, count); other != count {
		file.err = cmp.Or(file.err, refuseConfig("%s is %d, but %s is %d", key, count, alias, other))
	}
	return count
}

// settleExperts checks the settings, and drops those that have no effect so that equal mixtures compare equal.
func (c *Config) settleExperts() error {
	e := c.Experts
	if e == nil || !slices.Contains(e.Sparse, true) {
		c.Experts = nil
		return nil
	}
	err := cmp.Or(
		checkSize("the number of experts", e.Count, maxExperts/c.Layers),
		checkSize("moe_intermediate_size", e.Intermediate, maxWidth),
		checkSize("n_shared_experts", cmp.Or(e.Shared, 1), maxExperts),
		checkSize("n_group", cmp.Or(e.Rule.Groups, 1), maxExperts),
	)
	if err != nil {
		return err
	}
	if err := e.Rule.Check(e.Count); err != nil {
		return refuseConfig("%v (num_experts_per_tok, n_group, topk_group)", err)
	}
	if e.Rule.Groups <= 1 {
		e.Rule.Groups, e.Rule.KeptGroups = 0, 0
	}
	return nil
}
