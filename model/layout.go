package model

import (
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
)

// The weights outside the blocks.
const (
	EmbeddingName = "model.embed_tokens.weight"
	FinalNormName = "model.norm.weight"
	HeadName      = "lm_head.weight"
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
}

// Parameter is a weight that the forward pass reads.
type Parameter struct {
	Name  string
	Shape []int
}

// blockLayout names a block's weights. A norm that the family lacks has no name.
type blockLayout struct {
	attentionNorm, queryNorm, keyNorm, mlpNorm Parameter
	query, key, value, output, gate, up, down  Linear
}

func layerPrefix(layer int) string { return fmt.Sprintf("model.layers.%d.", layer) }

func (c *Config) layout(layer int) blockLayout {
	prefix := layerPrefix(layer)
	norm := func(module string, width int) Parameter {
		return Parameter{prefix + module + ".weight", []int{width}}
	}
	linear := func(module, fused string, outputs, inputs int, bias bool) Linear {
		return Linear{prefix + module, layer, fused, outputs, inputs, bias}
	}
	qkv, gateUp := prefix+"self_attn.qkv_proj", prefix+"mlp.gate_up_proj"
	queryWidth, keyWidth := c.Heads*c.HeadDim, c.KVHeads*c.HeadDim
	layout := blockLayout{
		attentionNorm: norm("input_layernorm", c.Hidden),
		query:         linear("self_attn.q_proj", qkv, queryWidth, c.Hidden, c.QKVBias),
		key:           linear("self_attn.k_proj", qkv, keyWidth, c.Hidden, c.QKVBias),
		value:         linear("self_attn.v_proj", qkv, keyWidth, c.Hidden, c.QKVBias),
		output:        linear("self_attn.o_proj", "", c.Hidden, queryWidth, c.OutputBias),
		mlpNorm:       norm("post_attention_layernorm", c.Hidden),
		gate:          linear("mlp.gate_proj", gateUp, c.Intermediate, c.Hidden, c.MLPBias),
		up:            linear("mlp.up_proj", gateUp, c.Intermediate, c.Hidden, c.MLPBias),
		down:          linear("mlp.down_proj", "", c.Hidden, c.Intermediate, c.MLPBias),
	}
	if c.QKNorm {
		layout.queryNorm, layout.keyNorm = norm("self_attn.q_norm", c.HeadDim), norm("self_attn.k_norm", c.HeadDim)
	}
	return layout
}

func (l blockLayout) linears() []Linear {
	return []Linear{l.query, l.key, l.value, l.output, l.gate, l.up, l.down}
}

func (l blockLayout) parameters() []Parameter {
	parameters := []Parameter{l.attentionNorm, l.queryNorm, l.keyNorm, l.mlpNorm}
	for _, linear := range l.linears() {
		parameters = append(parameters, linear.weight(), linear.bias())
	}
	return slices.DeleteFunc(parameters, func(p Parameter) bool { return p.Name == "" })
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

// Linears lists the blocks' linear layers in the order that they run. The head is not among them.
func (c *Config) Linears() []Linear {
	var linears []Linear
	for layer := range c.Layers {
		linears = append(linears, c.layout(layer).linears()...)
	}
	return linears
}

// Parameters lists the model's weights. A tied head is not listed apart from the embedding.
func (c *Config) Parameters() []Parameter {
	parameters := []Parameter{{EmbeddingName, []int{c.Vocabulary, c.Hidden}}}
	for layer := range c.Layers {
		parameters = append(parameters, c.layout(layer).parameters()...)
	}
	parameters = append(parameters, Parameter{FinalNormName, []int{c.Hidden}})
	if !c.TiedEmbeddings {
		parameters = append(parameters, Parameter{HeadName, []int{c.Vocabulary, c.Hidden}})
	}
	return parameters
}

// FlopsPerToken counts the operations in one model's matrix products and attention,
// logits included, per token of a window of seqLen tokens.
func (c *Config) FlopsPerToken(seqLen int) float64 {
	multiplications := float64(c.Vocabulary) * float64(c.Hidden)
	for _, linear := range c.Linears() {
		multiplications += float64(linear.Outputs) * float64(linear.Inputs)
	}
	tokens := float64(max(seqLen, 1))
	for _, window := range c.Windows {
		reach := tokens
		if window > 0 {
			reach = min(tokens, float64(window))
		}
		meanKeys := reach - reach*(reach-1)/(2*tokens)
		multiplications += 2 * meanKeys * float64(c.Heads*c.HeadDim)
	}
	return 2 * multiplications
}

// find returns a weight by name. Tied embeddings may be stored under either name or both;
// when both are, each is used as it is, as transformers does.
func (c *Config) find(m *codec.Model, name string) (*codec.Weight, bool) {
	weight, found := m.Weight(name)
	if !found && c.TiedEmbeddings {
		switch name {
		case HeadName:
			return m.Weight(EmbeddingName)
		case EmbeddingName:
			return m.Weight(HeadName)
		}
	}
	return weight, found
}

// inertSuffixes end the names of tensors that sit among the weights but play no part in the
// logits: RoPE tables that old savers wrote, and scales for an engine's KV cache or activations.
var inertSuffixes = []string{
	".inv_freq", ".cos_cached", ".sin_cached",
	".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".input_scale", ".output_scale",
}

// Check makes sure from headers alone that the forward pass is that of the checkpoint.
// A weight that is missing or misshapen is refused. One that sits in a module that the pass
// runs, but that the config does not call for, gives ErrUnsupported. Modules beyond the
// pass, such as layers for multi-token prediction, are let be.
func (c *Config) Check(m *codec.Model) error {
	expected := map[string]bool{}
	for _, parameter := range append(c.Parameters(), Parameter{HeadName, []int{c.Vocabulary, c.Hidden}}) {
		weight, found := c.find(m, parameter.Name)
		if !found {
			return job.Refuse("tensor %s is missing, though config.json calls for it", parameter.Name)
		}
		if !slices.Equal(weight.Shape, parameter.Shape) {
			return weight.Refuse("has shape %v, but config.json calls for %v", weight.Shape, parameter.Shape)
		}
		if !weight.IsFloat() {
			return weight.Refuse("holds %s, not floats", weight.Format)
		}
		expected[parameter.Name] = true
	}
	for _, weight := range m.Weights() {
		hasSuffix := func(suffix string) bool { return strings.HasSuffix(weight.Name, suffix) }
		if !expected[weight.Name] && c.runs(weight.Name) && !slices.ContainsFunc(inertSuffixes, hasSuffix) {
			return unsupported("tensor %s, which this %s config does not call for", weight.Name, c.Family)
		}
	}
	return nil
}

// runs reports whether a tensor's name puts it in a module of the forward pass.
func (c *Config) runs(name string) bool {
	var layer int
	if _, err := fmt.Sscanf(name, "model.layers.%d.", &layer); err == nil {
		return layer < c.Layers
	}
	return slices.ContainsFunc([]string{EmbeddingName, FinalNormName, HeadName}, func(weight string) bool {
		return strings.HasPrefix(name, strings.TrimSuffix(weight, "weight"))
	})
}
