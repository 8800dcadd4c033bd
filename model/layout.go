package model

import (
	"slices"
	"strconv"
	"strings"
)

// The weights outside the blocks, as a causal model names them.
const (
	EmbeddingName = "model.embed_tokens.weight"
	FinalNormName = "model.norm.weight"
	HeadName      = "lm_head.weight"
)

const layersPrefix = "model.layers."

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
)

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
}

// Parameter is a weight that the forward pass reads.
type Parameter struct {
	Name  string
	Shape []int
}

// branch lays out one of the parts that families share: it names the weights, says what feeds what, and builds the layer.
type branch interface {
	// mappings lists the inputs, the first of which comes from norm.
	mappings(norm Parameter) []Mapping
	// vectors lists the weights that belong to no linear layer. Those without a name do not count.
	vectors() []Parameter
	build(*builder) Layer
}

// half lays out a Residual.
type half struct {
	norm   Parameter
	branch branch
}

func (c *Config) layout(layer int) [2]half {
	at := path{c.name(layersPrefix) + strconv.Itoa(layer), layer}
	attention, mlp := half{norm: at.norm("input_layernorm", c.Hidden)}, half{norm: at.norm("post_attention_layernorm", c.Hidden)}
	if c.Latent != nil {
		attention.branch = c.latentLayout(at.child("self_attn"))
	} else {
		attention.branch = c.attentionLayout(at.child("self_attn"))
	}
	if c.IsSparse(layer) {
		mlp.branch = c.mixtureLayout(at.child(c.Experts.module))
	} else {
		mlp.branch = c.mlpLayout(at.child("mlp"), usualProjections, c.Intermediate)
	}
	return [2]half{attention, mlp}
}

// path is a module inside a block.
type path struct {
	module string
	layer  int
}

func (p path) child(name string) path { return path{p.module + "." + name, p.layer} }

func (p path) norm(name string, width int) Parameter {
	return Parameter{p.child(name).module + ".weight", []int{width}}
}

func (p path) linear(name string, outputs, inputs int, bias bool) Linear {
	module := p.child(name).module
	return Linear{Module: module, Layer: p.layer, Fused: FusedModule(module), Outputs: outputs, Inputs: inputs, Bias: bias}
}

var fusedNames = map[string]string{
	"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj",
	"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj",
	"q_a_proj": "fused_qkv_a_proj", "kv_a_proj_with_mqa": "fused_qkv_a_proj",
}

// FusedModule names the module that vLLM merges a linear one into, or gives "". All of a block's routed experts are one module there.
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

func (l Linear) weight() Parameter {
	return Parameter{l.Module + ".weight", []int{l.Outputs, l.Inputs}}
}

func (l Linear) bias() Parameter {
	if !l.Bias {
		return Parameter{}
	}
	return Parameter{l.Module + ".bias", []int{l.Outputs}}
}

// Linears lists the linear layers that may be quantized, block by block and in the order of
// the Mappings. Routers and the head are not among them.
func (c *Config) Linears() []Linear {
	return slices.DeleteFunc(c.AllLinears(), func(l Linear) bool { return l.Role == Router })
}

// AllLinears is Linears with the routers among them.
func (c *Config) AllLinears() []Linear {
	var linears []Linear
	for layer := range c.Layers {
		linears = append(linears, c.blockLinears(layer)...)
	}
	return linears
}

// blockLinears lists all of a block's linear layers, routers included.
func (c *Config) blockLinears(layer int) []Linear {
	var linears []Linear
	for _, mapping := range c.Mappings(layer) {
		linears = append(append(linears, mapping.Routers...), mapping.Consumers...)
	}
	return linears
}

// BlockParameters lists one block's weights.
func (c *Config) BlockParameters(layer int) []Parameter {
	var parameters []Parameter
	for _, half := range c.layout(layer) {
		parameters = append(append(parameters, half.norm), half.branch.vectors()...)
	}
	for _, linear := range c.blockLinears(layer) {
		parameters = append(parameters, linear.weight(), linear.bias())
	}
	return slices.DeleteFunc(parameters, func(p Parameter) bool { return p.Name == "" })
}

// Parameters lists the model's weights. A tied head is not listed apart from the embedding.
func (c *Config) Parameters() []Parameter {
	parameters := []Parameter{{c.name(EmbeddingName), []int{c.Vocabulary, c.Hidden}}}
	for layer := range c.Layers {
		parameters = append(parameters, c.BlockParameters(layer)...)
	}
	parameters = append(parameters, Parameter{c.name(FinalNormName), []int{c.Hidden}})
	if !c.TiedEmbeddings && !c.Headless {
		parameters = append(parameters, Parameter{HeadName, []int{c.Vocabulary, c.Hidden}})
	}
	return parameters
}
