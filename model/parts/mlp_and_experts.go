package parts

import (
	"math"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// MLPAndExperts describes an MLP and a mixture of experts that read the same hidden state, and whose outputs are
// added. Each has a norm before and after it, and the router has a norm of its own, so the Branch takes no other.
type MLPAndExperts struct {
	MLP             MLPSpec
	MLPPre, MLPPost *Norm

	Mixture                 MixtureSpec
	ExpertsPre, ExpertsPost *Norm
	// RouterPre gives the router's input, once divided by sqrt(hidden).
	RouterPre *Norm
	// ExpertScale names a vector inside the block, which multiplies each expert's output.
	ExpertScale string
}

// Kind implements Branch.
func (MLPAndExperts) Kind() string { return "MLP" }

// Mappings implements Branch.
func (s MLPAndExperts) Mappings(block Path, _ *Norm) []Mapping {
	experts := s.Mixture.Mappings(block, block.Norm(s.ExpertsPre, block.Hidden))
	experts[0].Routers, experts[0].Beside = nil, experts[0].Routers
	return append(s.MLP.Mappings(block, block.Norm(s.MLPPre, block.Hidden)), experts...)
}

// Vectors implements Branch.
func (s MLPAndExperts) Vectors(block Path) []Parameter {
	vectors := []Parameter{s.expertScale(block)}
	for _, norm := range []*Norm{s.MLPPre, s.MLPPost, s.ExpertsPre, s.ExpertsPost, s.RouterPre} {
		vectors = slices.Concat(vectors, weightsOf(block.Norm(norm, block.Hidden)))
	}
	return vectors
}

func (s MLPAndExperts) expertScale(block Path) Parameter {
	return block.Vector(s.ExpertScale, s.Mixture.Count)
}

// Cost implements Branch.
func (s MLPAndExperts) Cost(block Path, tokens int) Cost {
	return Cost{Activations: s.MLP.Cost(block, tokens).Activations + s.Mixture.Cost(block, tokens).Activations}
}

// Build implements Branch.
func (s MLPAndExperts) Build(block Path, b *Builder) Layer {
	norm := func(norm *Norm) Layer { return b.Norm(block.Norm(norm, block.Hidden)) }
	mlp, mlpPre, mlpPost := s.MLP.Build(block, b), norm(s.MLPPre), norm(s.MLPPost)
	mixture, expertsPre, expertsPost := s.Mixture.build(block, b), norm(s.ExpertsPre), norm(s.ExpertsPost)
	routerPre, expertScale := norm(s.RouterPre), b.weights.Vector(s.expertScale(block))

	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		tokens := x.Reshape(-1, block.Hidden)
		routing, weights := mixture.Route(routerPre.Forward(tokens).DivScalar(math.Sqrt(float64(block.Hidden))))
		weights = weights.Mul(expertScale.IndexSelect(0, routing.Choices(x.Device())))
		mixed := expertsPost.Forward(mixture.runExperts(expertsPre.Forward(tokens), routing, weights))
		return mlpPost.Forward(mlp.Forward(mlpPre.Forward(x))).Add(mixed.Reshape(x.Shape()...))
	})
}
