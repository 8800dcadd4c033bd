package parts

// Config holds the settings of the usual decoder: grouped-query attention and a gated MLP, each after an RMS norm.
// A family takes its parts from a Config, and changes those in which it differs.
type Config struct {
	Family                                   string
	Vocabulary, Hidden, Intermediate, Layers int
	Heads, KVHeads, HeadDim                  int
	NormEpsilon, NormOffset                  float64
	TiedEmbeddings                           bool
	// Windows holds each layer's sliding window, zero where attention is full. It may be nil.
	Windows []int
	RoPE    RoPE
}

// Norm returns the norm that is stored as the named module.
func (c *Config) Norm(module string) *Norm {
	return &Norm{Weight: module + ".weight", Offset: c.NormOffset, Epsilon: c.NormEpsilon}
}

// Attention returns a layer's attention, which has no biases.
func (c *Config) Attention(layer int) AttentionSpec {
	attention := AttentionSpec{Module: "self_attn", Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.HeadDim, RoPE: c.RoPE}
	if c.Windows != nil {
		attention.Window = c.Windows[layer]
	}
	return attention
}

// MLP returns the MLP, which has no biases.
func (c *Config) MLP() MLPSpec {
	return MLPSpec{Names: UsualMLPNames, Width: c.Intermediate, Activation: SwiGLU{}}
}

// Block puts the usual norm before each of two branches.
func (c *Config) Block(attention, mlp Branch) BlockSpec {
	return BlockSpec{
		{Pre: c.Norm("input_layernorm"), Branch: attention},
		{Pre: c.Norm("post_attention_layernorm"), Branch: mlp},
	}
}

// SandwichBlock puts a norm both before and after each of two branches.
func (c *Config) SandwichBlock(attention, mlp Branch) BlockSpec {
	return BlockSpec{
		{Pre: c.Norm("input_layernorm"), Branch: attention, Post: c.Norm("post_attention_layernorm")},
		{Pre: c.Norm("pre_feedforward_layernorm"), Branch: mlp, Post: c.Norm("post_feedforward_layernorm")},
	}
}

// Assemble puts a block for each layer between the embedding and the final norm.
func (c *Config) Assemble(block func(layer int) BlockSpec) *Spec {
	spec := &Spec{
		Family: c.Family, Root: UsualRoot, EmbeddingName: embedding, HeadName: HeadName,
		Vocabulary: c.Vocabulary, Hidden: c.Hidden, Layers: c.Layers, Heads: c.Heads, KVHeads: c.KVHeads,
		EmbeddingScale: 1, FinalNorm: *c.Norm("norm"), TiedEmbeddings: c.TiedEmbeddings,
	}
	for layer := range c.Layers {
		spec.Blocks = append(spec.Blocks, block(layer))
	}
	return spec
}

// Spec assembles the usual decoder, with no part changed.
func (c *Config) Spec() *Spec {
	return c.Assemble(func(layer int) BlockSpec { return c.Block(c.Attention(layer), c.MLP()) })
}
