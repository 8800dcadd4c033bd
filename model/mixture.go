package model

import (
	"strconv"

	"github.com/requant-project/requant/tensor"
)

// Mixture sends each token to a few of many MLPs. It builds an expert only while that runs,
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
	layout     *mixtureLayout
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
	// Rounding here would turn near ties, and blame the candidate for it.
	dev, rule := tokens.Device(), m.layout.config.Experts.Rule
	defer dev.SetPrecision(dev.Precision())
	dev.SetPrecision(tensor.Exact)
	logits := m.Router.Forward(tokens)
	if !m.Frozen {
		m.Routing = rule.Choose(logits, m.choiceBias)
	}
	return m.Routing, rule.Weights(logits, m.Routing)
}

// EachExpert visits the wanted experts in turn. A stored model's are each borrowed while the one
// before computes, and then leave the device and resident memory. Like a tensor op, it panics
// with a *tensor.Error if a weight is unusable or the stream was cancelled.
func (m *Mixture) EachExpert(wanted []int, visit func(index int, expert *MLP)) {
	build := func(i int, weights Weights) *MLP {
		b := &builder{Config: m.layout.config, weights: weights}
		expert := m.layout.expert(wanted[i]).build(b).(*MLP)
		for _, wrap := range m.wraps {
			b.slots.wrap(wrap)
		}
		return expert
	}
	block, isLent := m.weights.(*loan)
	if !isLent {
		for i, index := range wanted {
			visit(index, build(i, m.weights))
		}
		return
	}
	err := lendInTurn(block.ctx, len(wanted), func(int) *Stored { return block.model }, build, func(i int, expert *MLP) error {
		visit(wanted[i], expert)
		return nil
	})
	if err != nil {
		panic(&tensor.Error{Op: "experts", Err: err})
	}
}

// mixtureLayout is the branch that builds a Mixture. shared may be nil, and choiceBias have no name.
type mixtureLayout struct {
	config     *Config
	at         path
	router     Linear
	choiceBias Parameter
	shared     *mlpLayout
}

func (c *Config) mixtureLayout(at path) *mixtureLayout {
	e := c.Experts
	l := &mixtureLayout{config: c, at: at, router: at.linear("gate", e.Count, c.Hidden, false)}
	l.router.Role = Router
	if e.ChoiceBias {
		l.choiceBias = Parameter{l.router.Module + ".e_score_correction_bias", []int{e.Count}}
	}
	if e.Shared > 0 {
		l.shared = c.mlpLayout(at.child("shared_experts"), e.projections, e.Shared*e.Intermediate)
	}
	return l
}

func (l *mixtureLayout) expert(index int) *mlpLayout {
	e := l.config.Experts
	expert := l.config.mlpLayout(l.at.child("experts."+strconv.Itoa(index)), e.projections, e.Intermediate)
	expert.gate.Role, expert.up.Role, expert.down.Role = Routed, Routed, Routed
	return expert
}

func (l *mixtureLayout) vectors() []Parameter { return []Parameter{l.choiceBias} }

func (l *mixtureLayout) mappings(norm Parameter) []Mapping {
	mappings := []Mapping{{Norm: norm.Name, Routers: []Linear{l.router}, Expert: AllTokens}}
	add := func(mlp *mlpLayout, expert int) {
		mappings[0].Consumers = append(mappings[0].Consumers, mlp.gate, mlp.up)
		mappings = append(mappings, mlp.inner(expert))
	}
	for index := range l.config.Experts.Count {
		add(l.expert(index), index)
	}
	if l.shared != nil {
		add(l.shared, AllTokens)
	}
	return mappings
}

func (l *mixtureLayout) build(b *builder) Layer {
	m := &Mixture{layout: l, weights: b.weights}
	b.linear(&m.Router, l.router)
	if l.choiceBias.Name != "" {
		m.choiceBias = b.weights.Vector(l.choiceBias)
	}
	if l.shared != nil {
		m.Shared = l.shared.build(b)
	}
	return m
}
