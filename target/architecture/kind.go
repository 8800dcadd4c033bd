package architecture

// Kind says what a module is, as far as quantizing it goes.
type Kind string

// The kinds. The table has none for norms, convolutions and modules that hold a matrix as a bare parameter.
const (
	Unknown   Kind = ""
	Embedding Kind = "embedding"

	// Linear is an nn.Linear in a block, which loaders can replace by a quantized one.
	Linear Kind = "linear"
	// Conv1D is GPT-2's linear layer, whose weight is [inputs, outputs].
	Conv1D Kind = "conv1d"
	// Experts holds a block's routed experts in stacked tensors.
	Experts Kind = "experts"
	// CustomExperts compute otherwise than the module that transformers puts in their place under block FP8.
	CustomExperts Kind = "custom_experts"
	// ReplacedExperts become one MLP each under bitsandbytes and compressed-tensors, whatever the skip list says.
	ReplacedExperts Kind = "replaced_experts"

	// Head is a linear layer outside the blocks, such as a task head, a pooler or a projector.
	Head Kind = "head"
	// Tower is a linear layer of a model that serves the main one, such as a vision encoder.
	Tower Kind = "tower"
	// Router is a linear layer that weighs experts.
	Router Kind = "router"
	// Tied is a linear layer that shares its weight with another.
	Tied Kind = "tied"
	// Float32 is a linear layer in _keep_in_fp32_modules.
	Float32 Kind = "float32"
	// Read is a linear layer whose weight the model's code uses without calling the layer.
	Read Kind = "read"
	// Subclass derives from nn.Linear. Most loaders leave such a module as it is.
	Subclass Kind = "subclass"
)

// IsExperts reports whether a module holds routed experts.
func (k Kind) IsExperts() bool { return k == Experts || k == CustomExperts || k == ReplacedExperts }

// IsLinear reports whether a module is a linear layer of any sort.
func (k Kind) IsLinear() bool { return k != Unknown && k != Embedding && !k.IsExperts() }
