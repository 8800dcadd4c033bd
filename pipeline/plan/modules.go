package plan

import (
	"cmp"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target"
)

// Module is the smallest part that can have a format of its own: one linear layer, or all those that vLLM fuses.
type Module struct {
	Name    string
	Linears []model.Linear
	// Parameters counts its elements.
	Parameters int64
	// Prices lists its more precise formats, smallest first. The last is dense.
	Prices []Price
}

// Price is what a more precise format adds to the output.
type Price struct {
	// Variant names a target.Variant. It is empty for dense weights.
	Variant string
	Bytes   int64
}

// IsDense reports whether the format is the source's own.
func (p Price) IsDense() bool { return p.Variant == "" }

// Upgrade is a module in a more precise format than the baseline's.
type Upgrade struct {
	Module
	Price
}

// Upgrades pairs the module with each of its Prices.
func (m Module) Upgrades() (upgrades []Upgrade) {
	for _, price := range m.Prices {
		upgrades = append(upgrades, Upgrade{m, price})
	}
	return upgrades
}

// Dense is the last of the module's Upgrades.
func (m Module) Dense() Upgrade { return Upgrade{m, m.Prices[len(m.Prices)-1]} }

// Role is that of all its layers.
func (m Module) Role() model.Role { return m.Linears[0].Role }

// Patterns name the module to --skip.
func (m Module) Patterns() (patterns []string) {
	if m.Role() == model.Routed {
		return []string{m.Name}
	}
	for _, linear := range m.Linears {
		patterns = append(patterns, linear.Module)
	}
	return patterns
}

// Variants lists the formats that the plan's target can mix with its own.
func (p *Plan) Variants() []target.Variant {
	hasSymmetric := func(unit Unit) bool {
		return slices.ContainsFunc(unit.Weights, func(entry Entry) bool { return entry.Symmetric })
	}
	return target.Variants(p.Encoding, slices.ContainsFunc(p.Units, hasSymmetric))
}

// Modules lists, block by block, what a baseline quantizes. source is in the plan's View.
func (p *Plan) Modules(source *codec.Model, config *model.Spec) (modules []Module) {
	entries, positions, variants := map[string]Entry{}, map[string]int{}, p.Variants()
	for _, unit := range p.Units {
		for _, entry := range unit.Weights {
			entries[entry.Name] = entry
		}
	}
	for _, linear := range config.Linears() {
		entry, name := entries[linear.Module+codec.WeightSuffix], cmp.Or(linear.Fused, linear.Module)
		if entry.Reason != "" || entry.Name == "" { // an expert that stays fused has no entry of its own
			continue
		}
		weight, _ := source.Weight(entry.Name) // the plan was made from this source
		var prices []Price
		if linear.Role != model.Routed { // transformers gives all experts the first group's scheme
			for _, variant := range variants {
				prices = append(prices, Price{variant.Name, sizeIn(variant.Format, weight)})
			}
		}
		prices = append(prices, Price{Bytes: sizeIn(target.Unquantized(weight), weight)})
		if _, listed := positions[name]; !listed {
			positions[name] = len(modules)
			modules = append(modules, Module{Name: name, Prices: make([]Price, len(prices))})
		}
		module := &modules[positions[name]]
		module.Linears = append(module.Linears, linear)
		module.Parameters += int64(weight.Elements())
		for i, price := range prices {
			module.Prices[i].Variant = price.Variant
			module.Prices[i].Bytes += price.Bytes - sizeIn(p.FormatOf(entry), weight)
		}
	}
	return modules
}

// HeaderBytes is no less than what the headers of the output's weights files take, however its modules are upgraded.
func (p *Plan) HeaderBytes(source *codec.Model) int64 {
	// Beside its name, a tensor's line has its dtype, its shape and two offsets.
	const perTensor, perShard = 104, 64
	size := int64(2 * perShard * len(p.Units))
	for _, unit := range p.Units {
		for _, entry := range unit.Weights {
			weight, _ := source.Weight(entry.Name) // the plan was made from this source
			for _, stored := range p.Tensors(weight, entry) {
				size += int64(len(stored.Name)) + perTensor
			}
		}
	}
	return size
}
