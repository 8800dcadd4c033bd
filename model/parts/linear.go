package parts

import "strings"

// Role says which tokens a linear layer sees, and what for.
type Role uint8

// The roles.
const (
	// Plain layers see every token.
	Plain Role = iota
	// Router layers choose experts, and are never quantized.
	Router
	// Routed layers belong to an expert, and see only its tokens.
	Routed
	// Sensitive layers are gates and the like, which are small and are never quantized.
	Sensitive
)

// StaysDense reports whether layers of this role are never quantized.
func (r Role) StaysDense() bool { return r == Router || r == Sensitive }

// Linear names one linear layer of a decoder block.
type Linear struct {
	// Module is the full path, without ".weight".
	Module string
	Layer  int
	// Fused is the module that vLLM merges this one into, if any. Its parts must share one format.
	Fused           string
	Outputs, Inputs int
	Bias            bool
	Role            Role
	// Expert is the index of the expert that a Routed layer belongs to.
	Expert int
}

// Path is a module of a model, under which parts name their weights.
type Path struct {
	// Hidden is the width of the hidden state.
	Hidden int

	prefix        string
	layer, expert int
}

// Child returns the path of a module inside p, or p itself for no name.
func (p Path) Child(name string) Path {
	if name != "" {
		p.prefix += name + "."
	}
	return p
}

// Norm returns a copy of a norm inside p, with its full name and its width. nil stays nil.
func (p Path) Norm(norm *Norm, width int) *Norm {
	if norm == nil {
		return nil
	}
	placed := *norm
	placed.width = width
	if norm.Weight != "" {
		placed.Weight = p.prefix + norm.Weight
	}
	return &placed
}

// Vector names a weight inside p that belongs to no linear layer.
func (p Path) Vector(name string, shape ...int) Parameter { return Parameter{p.prefix + name, shape} }

// Linear names a linear layer inside p.
func (p Path) Linear(name string, outputs, inputs int, bias bool) Linear {
	module := p.prefix + name
	return Linear{
		Module: module, Layer: p.layer, Expert: p.expert, Fused: FusedModule(module),
		Outputs: outputs, Inputs: inputs, Bias: bias,
	}
}

// Sensitive names a linear layer inside p that has no bias and is never quantized.
func (p Path) Sensitive(name string, outputs, inputs int) Linear {
	linear := p.Linear(name, outputs, inputs, false)
	linear.Role = Sensitive
	return linear
}

var fusedNames = map[string]string{
	"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj",
	"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj",
	"in_proj_qkv": "in_proj_qkvz", "in_proj_z": "in_proj_qkvz", "in_proj_b": "in_proj_ba", "in_proj_a": "in_proj_ba",
	"q_a_proj": "fused_qkv_a_proj", "kv_a_proj_with_mqa": "fused_qkv_a_proj",
}

// FusedModule names the module that vLLM merges a linear one into, or gives "".
// All of a block's routed experts are one module there.
func FusedModule(module string) string {
	const experts = ".experts"
	if at := strings.Index(module, experts+"."); at >= 0 {
		return module[:at+len(experts)]
	}
	parent := module[:strings.LastIndexByte(module, '.')+1]
	if fused := fusedNames[module[len(parent):]]; fused != "" {
		return parent + fused
	}
	return ""
}

// Weight names the layer's matrix.
func (l Linear) Weight() Parameter {
	return Parameter{l.Module + ".weight", []int{l.Outputs, l.Inputs}}
}

func (l Linear) bias() Parameter { return Parameter{l.Module + ".bias", []int{l.Outputs}} }
