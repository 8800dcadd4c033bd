package report

import (
	"bytes"
	"regexp"
)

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
	// KLHistogram counts the positions by their KL.
	KLHistogram Histogram `json:"kl_histogram"`
	// Top1Agreement is the share of positions at which both favour the same token.
	Top1Agreement     float64 `json:"top1_agreement"`
	Top1StandardError float64 `json:"top1_standard_error"`
	// The perplexities' standard errors say how much each would vary with the text. They vary
	// together, so their difference is known far better than these suggest.
	PerplexitySource                 float64 `json:"perplexity_source"`
	PerplexitySourceStandardError    float64 `json:"perplexity_source_standard_error"`
	PerplexityCandidate              float64 `json:"perplexity_candidate"`
	PerplexityCandidateStandardError float64 `json:"perplexity_candidate_standard_error"`
	// LayerErrors holds the relative error of the hidden state after each block.
	LayerErrors []float64 `json:"layer_errors"`
	// Routing is nil unless the model is a mixture of experts.
	Routing *Routing `json:"routing,omitempty"`
	// F16Peak is nil unless loaders run the candidate in F16.
	F16Peak *Peak `json:"f16_peak,omitempty"`
}

// HiddenStates stands in for Forward where the model has no head. Every figure is finite.
type HiddenStates struct {
	Tokens int `json:"tokens"`
	// OutputError is the root mean square error after the final norm, relative to the
	// standard deviation of the source's values over the tokens.
	OutputError float64   `json:"output_error"`
	LayerErrors []float64 `json:"layer_errors"`
	F16Peak     *Peak     `json:"f16_peak,omitempty"`
}

// Peak is a model's largest activation, in magnitude.
type Peak struct {
	Value float64 `json:"value"`
	Where string  `json:"where"`
}

// Histogram counts values in bins of equal width on a logarithmic scale.
type Histogram struct {
	// Edges has one entry more than Counts. Bin i holds values from Edges[i] up to Edges[i+1],
	// and the last any above that too.
	Edges  []float64 `json:"edges"`
	Counts []int     `json:"counts"`
	// Below counts the values under the first edge, zeros among them.
	Below int `json:"below"`
}

// Routing compares the experts that the two models send the same tokens to.
type Routing struct {
	ExpertsPerToken int `json:"experts_per_token"`
	// Agreement and Overlap are the means of the layers' figures.
	Agreement float64 `json:"agreement"`
	Overlap   float64 `json:"overlap"`
	// Layers has an entry for each block that has experts.
	Layers []LayerRouting `json:"layers"`
}

// LayerRouting is one block's part of Routing.
type LayerRouting struct {
	Layer int `json:"layer"`
	// Agreement is the share of tokens for which both models choose the very same experts.
	Agreement float64 `json:"agreement"`
	// Overlap is the share of the source's choices that the candidate makes too.
	Overlap float64 `json:"overlap"`
	// Tokens counts the tokens that the candidate sends to each expert. An expert with none was not run.
	Tokens []int `json:"tokens"`
}

// countList matches an indented list of whole numbers. No JSON string holds a line break, so none can match.
var countList = regexp.MustCompile(`\[\n[\d,\s]+\]`)

// foldCounts puts each list of counts on one line. A line for every expert would make up most of a report.
func foldCounts(indented []byte) []byte {
	return countList.ReplaceAllFunc(indented, func(list []byte) []byte { return bytes.Join(bytes.Fields(list), nil) })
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
