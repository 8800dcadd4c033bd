package families

import (
	"cmp"

	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/model/parts"
)

// maxExperts bounds the experts of all layers together. The largest models have some 25,000.
const maxExperts = 1 << 18

// fusedLayout returns nil for a family that does not fuse its experts.
func (f family) fusedLayout() *view.ExpertLayout {
	names, layout := f.fusedExperts, f.expertLayout
	if names == nil {
		return nil
	}
	layout.Names = view.ExpertNames{Module: names.Module, Gate: names.Gate, Up: names.Up, Down: names.Down}
	return &layout
}

// expertCount reads the number of experts, which transformers 4 and 5 may save under different keys.
func (k *keys) expertCount(fallback int, key, alias string) int {
	count := get(k, key, get(k, alias, fallback))
	if other := get(k, alias, count); other != count {
		k.refuse("%s is %d, but %s is %d", key, count, alias, other)
	}
	return count
}

// checkMixture checks the settings of a mixture that some block has. It returns them
// without those that have no effect, so that equal mixtures compare equal.
func (k *keys) checkMixture(c *parts.Config, m parts.MixtureSpec) parts.MixtureSpec {
	k.checkSize("the number of experts", m.Count, maxExperts/c.Layers)
	k.checkSize("moe_intermediate_size", m.Width, maxWidth)
	k.checkSize("the width of the shared experts", cmp.Or(m.Shared.Width, 1), maxWidth)
	k.checkSize("n_group", cmp.Or(m.Rule.Groups, 1), maxExperts)
	if err := m.Rule.Check(m.Count); err != nil {
		k.refuse("%v (num_experts_per_tok, n_group, topk_group)", err)
	}
	if m.Rule.Groups <= 1 {
		m.Rule.Groups, m.Rule.KeptGroups = 0, 0
	}
	return m
}
