package parts

import "github.com/requant-project/requant/tensor"

// Latent experts run in a narrower space than the hidden state, between two projections that all of them share.
// The router and the shared expert still read the hidden state.

// latentProjections returns the layers into the experts' space and out of it, which stay dense.
func (s MixtureSpec) latentProjections(block Path) (into, back Linear) {
	at := block.Child(s.Names.Module)
	return at.Sensitive("fc1_latent_proj", s.Latent, at.Hidden), at.Sensitive("fc2_latent_proj", at.Hidden, s.Latent)
}

// withLatentInput moves the routed experts from the first of a mixture's mappings to an input of their own.
// No scale is folded into that one. The mixture must have a shared expert.
func (s MixtureSpec) withLatentInput(block Path, mappings []Mapping) []Mapping {
	into, back := s.latentProjections(block)
	hidden, latent := mappings[0], Mapping{Beside: []Linear{back}, Expert: AllTokens}
	hidden.Consumers, hidden.Routers = nil, append(hidden.Routers, into)
	for _, linear := range mappings[0].Consumers {
		if linear.Role == Routed {
			latent.Consumers = append(latent.Consumers, linear)
		} else {
			hidden.Consumers = append(hidden.Consumers, linear)
		}
	}
	return append([]Mapping{hidden, latent}, mappings[1:]...)
}

// runLatentExperts is runExperts between the projections, if the mixture has them.
func (m *Mixture) runLatentExperts(
	tokens *tensor.Tensor, routing *tensor.Routing, weights *tensor.Tensor,
) *tensor.Tensor {
	if m.spec.Latent == 0 {
		return m.runExperts(tokens, routing, weights)
	}
	return m.fromLatent.Forward(m.runExperts(m.toLatent.Forward(tokens), routing, weights))
}
