package report

// Forward compares the two models' predictions on the same text. Every figure is finite.
type Forward struct {
	// Tokens is the number of positions compared.
	Tokens  int `json:"tokens"`
	Windows int `json:"windows"`
	// KLMean is the mean of KL(source || candidate), in nats per token.
	KLMean          float64 `json:"kl_mean"`
	KLStandardError float64 `json:"kl_standard_error"`
	KLP99           float64 `json:"kl_p99"`
	KLMax           float64 `json:"kl_max"`
	// Top1Agreement is the share of positions at which both favour the same token.
	Top1Agreement       float64 `json:"top1_agreement"`
	PerplexitySource    float64 `json:"perplexity_source"`
	PerplexityCandidate float64 `json:"perplexity_candidate"`
	// LayerErrors holds the relative error of the hidden state after each block.
	LayerErrors []float64 `json:"layer_errors"`
}

// GradientCheck says whether the candidate can be trained through. Every figure is finite.
type GradientCheck struct {
	Passed bool `json:"passed"`
	// Reason says what failed, and in which block.
	Reason string `json:"reason,omitempty"`
	// MaxRelativeError is the largest of the blocks' errors; Tolerance is its limit.
	MaxRelativeError float64         `json:"max_relative_error"`
	Tolerance        float64         `json:"tolerance"`
	Tokens           int             `json:"tokens"`
	Blocks           []BlockGradient `json:"blocks"`
	// AdapterLoss is the loss before each AdamW step of a throw-away LoRA adapter, and after the last.
	AdapterLoss []float64 `json:"adapter_loss"`
}

// BlockGradient holds one decoder block's part of the gradient check.
type BlockGradient struct {
	// RelativeError compares a backpropagated directional derivative with central differences.
	RelativeError float64 `json:"relative_error"`
	// Cosine compares the source's and the candidate's gradients at the block's input.
	Cosine float64 `json:"cosine"`
}
