package parts

import (
	"strconv"

	"github.com/requant-project/requant/tensor"
)

// MixtureSpec describes a mixture of experts, which sends each token to a few of many MLPs.
type MixtureSpec struct {
	// Names.Module is the mixture, and the other names are those inside each expert.
	Names      MLPNames
	Activation Activation
	// Count is the number of routed experts, and Width that of each.
	Count int `key:"the number of experts"`
	Width int `key:"moe_intermediate_size"`
	// Shared is how many more experts every token goes to. They are stored as one MLP.
	Shared int `key:"n_shared_experts"`
	Rule   tensor.RoutingRule
	// ChoiceBias says that the router has a bias, which changes the choice of experts but not their weights.
	ChoiceBias bool
}

func (s MixtureSpec) router(block Path) Linear {
	router := block.Child(s.Names.Module).Linear("gate", s.Count, block.Hidden, false)
	router.Role = Router
	return router
}

func (s MixtureSpec) mlp(block Path, module string, width int) mlpLinears {
	mlp := MLPSpec{Names: s.Names, Width: width}
	mlp.Names.Module = module
	return mlp.linears(block.Child(s.Names.Module))
}

func (s MixtureSpec) shared(block Path) mlpLinears {
	return s.mlp(block, "shared_experts", s.Shared*s.Width)
}

func (s MixtureSpec) expert(block Path, index int) mlpLinears {
	expert := s.mlp(block, "experts."+strconv.Itoa(index), s.Width)
	expert.gate.Role, expert.up.Role, expert.down.Role = Routed, Routed, Routed
	return expert
}

// Kind implements Branch.
func (MixtureSpec) Kind() string { return "MLP" }

// Mappings implements Branch.
func (s MixtureSpec) Mappings(block Path, pre Norm) []Mapping {
	mappings := []Mapping{{Norm: &pre, Routers: []Linear{s.router(block)}, Expert: AllTokens}}
	add := func(mlp mlpLinears, expert int) {
		mappings[0].Consumers = append(mappings[0].Consumers, mlp.gate, mlp.up)
		mappings = append(mappings, mlp.downMapping(expert))
	}
	for index := range s.Count {
		add(s.expert(block, index), index)
	}
	if s.Shared > 0 {
		add(s.shared(block), AllTokens)
	}
	return mappings
}

// Vectors implements Branch.
func (s MixtureSpec) Vectors(block Path) []Parameter {
	if !s.ChoiceBias {
		return nil
	}
	return []Parameter{{s.router(block).Module + ".e_score_correction_bias", []int{s.Count}}}
}

// Cost implements Branch.
func (s MixtureSpec) Cost(block Path, _ int) Cost {
	widest := int64(s.Width) * int64(max(s.Shared, 1))
	return Cost{Activations: max(3*widest, 2*int64(s.Rule.PerToken)*int64(block.Hidden))}
}

// Build implements Branch.
func (s MixtureSpec) Build(block Path, b *Builder) Layer {
	m := &Mixture{spec: s, block: block, model: b.spec, weights: b.weights}
	b.Linear(&m.Router, s.router(block))
	if s.ChoiceBias {
		m.choiceBias = b.weights.Vector(s.Vectors(block)[0])
	}
	if s.Shared > 0 {
		m.Shared = s.shared(block).build(b, s.Activation)
	}
	return m
}

// ExpertLoader is implemented by Weights that keep an expert on the device only while it runs.
type ExpertLoader interface {
	// LoadExperts builds and visits count experts in turn, and frees each after its visit.
	LoadExperts(count int, build func(i int, weights Weights) *MLP, visit func(i int, expert *MLP)) error
}

// Mixture runs a MixtureSpec. It builds an expert only while that runs,
// forward or backward, and never one that has no token.
type Mixture struct {
	Router Layer
	// Shared, which may be nil, takes every token.
	Shared Layer
	// Routing is the latest choice of experts. While Frozen is set, Forward keeps to it, which
	// makes the mixture a smooth function of its input.
	Routing *tensor.Routing
	Frozen  bool

	choiceBias *tensor.Tensor
	spec       MixtureSpec
	block      Path
	model      *Spec
	weights    Weights
	wraps      []func(Linear, Layer) Layer
}

// Forward maps [..., hidden] to the same shape.
func (m *Mixture) Forward(x *tensor.Tensor) *tensor.Tensor {
	tokens := x.Reshape(-1, x.Dim(-1))
	routing, weights := m.Route(tokens)
	rows := routing.Dispatch(tokens)
	outputs := routing.Grouped(rows, func(wanted []int, visit func(int, tensor.Expert)) {
		m.EachExpert(wanted, func(index int, expert *MLP) { visit(index, expert.Forward) })
	})
	rows.Free()
	mixed := routing.Combine(outputs, weights).Reshape(x.Shape()...)
	outputs.Free()
	if m.Shared == nil {
		return mixed
	}
	return mixed.Add(m.Shared.Forward(x))
}

// Route chooses experts for tokens [tokens, hidden], and returns their weights too.
func (m *Mixture) Route(tokens *tensor.Tensor) (*tensor.Routing, *tensor.Tensor) {
	// A fast product could flip a near tie between experts, which would count against the quantized model.
	dev, rule := tokens.Device(), m.spec.Rule
	defer dev.SetPrecision(dev.Precision())
	dev.SetPrecision(tensor.Exact)
	logits := m.Router.Forward(tokens)
	if !m.Frozen {
		m.Routing = rule.Choose(logits, m.choiceBias)
	}
	return m.Routing, rule.Weights(logits, m.Routing)
}

// EachExpert visits the wanted experts in turn. Like a tensor op, it panics with a *tensor.Error
// if a weight is unusable or the stream was cancelled.
func (m *Mixture) EachExpert(wanted []int, visit func(index int, expert *MLP)) {
	build := func(i int, weights Weights) *MLP {
		b := &Builder{spec: m.model, weights: weights}
		expert := m.spec.expert(m.block, wanted[i]).build(b, m.spec.Activation)
		for _, wrap := range m.wraps {
			b.slots.wrap(wrap)
		}
		return expert
	}
	loader, isLoader := m.weights.(ExpertLoader)
	if !isLoader {
		for i, index := range wanted {
			visit(index, build(i, m.weights))
		}
		return
	}
	err := loader.LoadExperts(len(wanted), build, func(i int, expert *MLP) { visit(wanted[i], expert) })
	if err != nil {
		panic(&tensor.Error{Op: "experts", Err: err})
	}
}
