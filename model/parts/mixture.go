package parts

import (
	"cmp"
	"strconv"

	"github.com/requant-project/requant/tensor"
)

// MixtureSpec describes a mixture of experts, which sends each token to a few of many MLPs.
type MixtureSpec struct {
	// Names.Module is the mixture, and the other names are those inside each expert.
	Names MLPNames
	// Router names the linear layer inside the mixture that scores the experts. Empty stands for "gate".
	Router     string
	Activation Activation
	// Count is the number of routed experts, and Width that of each.
	Count int `key:"the number of experts"`
	Width int `key:"moe_intermediate_size"`
	// Latent, unless it is zero, is the width of the routed experts' input and output.
	Latent int `key:"moe_latent_size"`
	Shared SharedExpert
	Rule   tensor.RoutingRule
	// ChoiceBias, if it is set, names a vector inside the mixture that changes the choice of experts but not their weights.
	ChoiceBias string
	// Bias gives a bias to the router and to each expert's layers. Interleaved is as in MLPSpec.
	Bias, Interleaved bool
}

// SharedExpert describes an MLP inside a mixture that every token goes to. The zero value stands for none.
type SharedExpert struct {
	Module string
	Width  int `key:"the width of the shared experts"`
	// Gate, if it is set, names a linear layer with one output, whose sigmoid multiplies the MLP's.
	Gate string
}

func (s MixtureSpec) router(block Path) Linear {
	router := block.Child(s.Names.Module).Linear(cmp.Or(s.Router, "gate"), s.Count, block.Hidden, s.Bias)
	router.Role = Router
	return router
}

func (s MixtureSpec) mlp(block Path, module string, width int, role Role) mlpLinears {
	mlp := MLPSpec{Names: s.Names, Width: width, Bias: s.Bias, Activation: s.Activation, Interleaved: s.Interleaved}
	mlp.Names.Module = module
	return mlp.linears(block.Child(s.Names.Module), role)
}

func (s MixtureSpec) shared(block Path) mlpLinears {
	return s.mlp(block, s.Shared.Module, s.Shared.Width, Plain)
}

func (s MixtureSpec) sharedGate(block Path) Linear {
	return block.Child(s.Names.Module).Sensitive(s.Shared.Gate, 1, block.Hidden)
}

func (s MixtureSpec) expert(block Path, index int) mlpLinears {
	block.Hidden, block.expert = cmp.Or(s.Latent, block.Hidden), index
	return s.mlp(block, "experts."+strconv.Itoa(index), s.Width, Routed)
}

// Kind implements Branch.
func (MixtureSpec) Kind() string { return "MLP" }

// Mappings implements Branch.
func (s MixtureSpec) Mappings(block Path, pre *Norm) []Mapping {
	mappings := []Mapping{{Norm: pre, Routers: []Linear{s.router(block)}, Expert: AllTokens}}
	add := func(mlp mlpLinears, expert int) {
		mappings[0].Consumers = append(mappings[0].Consumers, mlp.first...)
		mappings = append(mappings, mlp.downMapping(expert))
	}
	for index := range s.Count {
		add(s.expert(block, index), index)
	}
	if s.Shared.Width > 0 {
		add(s.shared(block), AllTokens)
	}
	if s.Shared.Gate != "" {
		mappings[0].Routers = append(mappings[0].Routers, s.sharedGate(block))
	}
	if s.Latent > 0 {
		return s.withLatentInput(block, mappings)
	}
	return mappings
}

// Vectors implements Branch.
func (s MixtureSpec) Vectors(block Path) []Parameter {
	if s.ChoiceBias == "" {
		return nil
	}
	return []Parameter{block.Child(s.Names.Module).Vector(s.ChoiceBias, s.Count)}
}

// Cost implements Branch.
func (s MixtureSpec) Cost(block Path, _ int) Cost {
	widest := int64(max(s.Width, s.Shared.Width))
	return Cost{Activations: max(3*widest, 2*int64(s.Rule.PerToken)*int64(block.Hidden))}
}

// Build implements Branch.
func (s MixtureSpec) Build(block Path, b *Builder) Layer { return s.build(block, b) }

func (s MixtureSpec) build(block Path, b *Builder) *Mixture {
	m := &Mixture{spec: s, block: block, model: b.spec, weights: b.weights}
	b.mixture = m
	b.Linear(&m.Router, s.router(block))
	if s.ChoiceBias != "" {
		m.choiceBias = b.weights.Vector(s.Vectors(block)[0])
	}
	if s.Shared.Width > 0 {
		m.Shared = s.shared(block).build(b)
	}
	if s.Shared.Gate != "" {
		b.Linear(&m.sharedGate, s.sharedGate(block))
	}
	if s.Latent > 0 {
		into, back := s.latentProjections(block)
		b.Linear(&m.toLatent, into)
		b.Linear(&m.fromLatent, back)
	}
	return m
}

// ExpertLoader is implemented by Weights that need not keep an expert on the device once it has run.
type ExpertLoader interface {
	// LoadExperts builds and visits count experts in turn, and may free each after its visit.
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

	sharedGate, toLatent, fromLatent Layer

	choiceBias *tensor.Tensor
	spec       MixtureSpec
	block      Path
	model      *Spec
	weights    Weights
	wraps      []func(Linear, Layer) Layer
	// observers are shown the experts' input.
	observers []func(tokens *tensor.Tensor)
}

// Forward maps [..., hidden] to the same shape.
func (m *Mixture) Forward(x *tensor.Tensor) *tensor.Tensor {
	tokens := x.Reshape(-1, x.Dim(-1))
	routing, weights := m.Route(tokens)
	mixed := m.runLatentExperts(tokens, routing, weights).Reshape(x.Shape()...)
	if m.Shared == nil {
		return mixed
	}
	shared := m.Shared.Forward(x)
	if m.sharedGate != nil {
		shared = shared.Mul(m.sharedGate.Forward(x).Sigmoid())
	}
	return mixed.Add(shared)
}

// runExperts returns the weighted sum of the chosen experts' outputs for each of tokens [tokens, hidden].
func (m *Mixture) runExperts(tokens *tensor.Tensor, routing *tensor.Routing, weights *tensor.Tensor) *tensor.Tensor {
	for _, observe := range m.observers {
		observe(tokens)
	}
	rows := routing.Dispatch(tokens)
	outputs := routing.Grouped(rows, m.Experts)
	defer outputs.Free()
	rows.Free()
	return routing.Combine(outputs, weights)
}

// Experts is EachExpert as a tensor.Experts.
func (m *Mixture) Experts(wanted []int, visit func(int, tensor.Expert)) {
	m.EachExpert(wanted, func(index int, expert *MLP) { visit(index, expert.Forward) })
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
		expert := m.spec.expert(m.block, wanted[i]).build(b)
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
