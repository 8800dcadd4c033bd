// Package parts holds what decoders are made of: norms, attention, MLPs and mixtures of experts. A Spec says how one
// model puts them together. The package knows no family, config file or storage format.
//
// Most parts come as a pair: an XSpec holds the settings and names the weights, and builds the layer X that runs.
package parts

import (
	"slices"
	"strconv"
	"sync"

	"github.com/requant-project/requant/job"
)

// The usual names of the weights outside the blocks.
const (
	UsualRoot     = "model."
	EmbeddingName = UsualRoot + embedding
	HeadName      = "lm_head.weight"

	embedding = "embed_tokens.weight"
)

// Spec says what a model computes and which weights it reads.
// Here and in the parts, a field's tag is the config key by which Diff reports it, or "-" if Diff ignores it.
type Spec struct {
	// Family is the model_type, for messages.
	Family string `key:"-"`
	// Root is the prefix of every weight's name but the head's.
	Root string `key:"-"`
	// EmbeddingName is the embedding's weight, after Root.
	EmbeddingName string `key:"-"`
	// HeadName is the head's weight, which need not be stored.
	HeadName string `key:"-"`

	Vocabulary int `key:"vocab_size"`
	Hidden     int `key:"hidden_size"`
	Layers     int `key:"num_hidden_layers"`
	Heads      int `key:"num_attention_heads"`
	KVHeads    int `key:"num_key_value_heads"`

	// EmbeddingScale multiplies the embeddings that enter the first block.
	EmbeddingScale float64 `key:"the scale of the embeddings"`
	// EmbeddingNorm follows that. It is weightless, or nil.
	EmbeddingNorm *Norm
	Blocks        []BlockSpec
	FinalNorm     Norm
	// SharedChannels is the width of the keys and values that blocks hand to later ones.
	SharedChannels int `key:"-"`
	// PerLayerInputs is the branch of that type that every block has, or nil.
	PerLayerInputs *PerLayerInputs
	// LogitScale multiplies the logits, and LogitCap then makes them LogitCap * tanh(logits/LogitCap). Zero does nothing.
	LogitScale float64 `key:"the scale of the logits"`
	LogitCap   float64 `key:"final_logit_softcapping"`
	// DenseTokens, unless it is zero, is the longest window in which a model's sparse attention still reads every key.
	DenseTokens int `key:"index_topk"`

	TiedEmbeddings bool `key:"-"`
	Task           Task `key:"-"`
	// Wrapped says that the checkpoint may hold towers beside the decoder, which the Spec does not describe.
	Wrapped bool `key:"-"`
	// Headless marks a checkpoint that has no logits over the vocabulary, as embedding and reward models have none.
	Headless bool `key:"-"`

	// rotaryTables maps a rotaryKey to its latest rotaryTables.
	rotaryTables sync.Map
}

// Task is what the class that a config names does with the last hidden states.
type Task uint8

// The tasks.
const (
	// Generate predicts the next token.
	Generate Task = iota
	// Embed returns them as they are.
	Embed
	// Classify scores them, as reward models do.
	Classify
)

// BlockSpec lists a block's sublayers in the order that they run.
type BlockSpec []Sublayer

// Sublayer adds Scale * Post(Branch(Pre(x))) to the hidden state x. Either norm may be nil.
type Sublayer struct {
	Pre    *Norm
	Branch Branch
	Post   *Norm
	// Scale does nothing if it is zero.
	Scale float64 `key:"residual_multiplier"`
}

// Branch describes the part of a sublayer that lies between its norms. Each method takes the block's path.
type Branch interface {
	// Kind is what reports call the branch.
	Kind() string
	// Mappings lists the inputs of the branch's linear layers, of which the first comes from pre, which may be nil.
	Mappings(block Path, pre *Norm) []Mapping
	// Vectors lists the weights that belong to no linear layer.
	Vectors(block Path) []Parameter
	// Cost is what a token takes in a window of so many tokens.
	Cost(block Path, tokens int) Cost
	Build(block Path, b *Builder) Layer
}

// Parameter is a weight that the forward pass reads.
type Parameter struct {
	Name  string
	Shape []int
}

// Embedding is the table of token embeddings.
func (s *Spec) Embedding() Parameter {
	return Parameter{s.Root + s.EmbeddingName, []int{s.Vocabulary, s.Hidden}}
}

// CheckTokens refuses an id that has no row in the embedding, and a window that is too long to run.
func (s *Spec) CheckTokens(windows ...[]int32) error {
	for _, window := range windows {
		if s.DenseTokens > 0 && len(window) > s.DenseTokens {
			return job.Refuse("a window has %d tokens, but beyond %d (index_topk) this model's attention is sparse, "+
				"which requant does not run: lower --seq-len", len(window), s.DenseTokens)
		}
		for _, token := range window {
			if token < 0 || int(token) >= s.Vocabulary {
				return job.Refuse("token id %d is beyond the embedding's %d rows: the tokenizer does not fit the model",
					token, s.Vocabulary)
			}
		}
	}
	return nil
}

// Head is the projection onto the vocabulary. A model with tied embeddings need not store it.
func (s *Spec) Head() Parameter { return Parameter{s.HeadName, []int{s.Vocabulary, s.Hidden}} }

// OutputNorm is the FinalNorm with its full name.
func (s *Spec) OutputNorm() *Norm { return Path{prefix: s.Root}.Norm(&s.FinalNorm, s.Hidden) }

// BlocksPrefix precedes the block's number in the name of each of its weights.
func (s *Spec) BlocksPrefix() string { return s.Root + "layers." }

func (s *Spec) blockPath(layer int) Path {
	return Path{prefix: s.BlocksPrefix() + strconv.Itoa(layer) + ".", layer: layer, Hidden: s.Hidden}
}

// PreNorms returns the norm before each of a block's sublayers, with its full name, or nil where there is none.
func (s *Spec) PreNorms(layer int) (norms []*Norm) {
	for _, sublayer := range s.Blocks[layer] {
		norms = append(norms, s.blockPath(layer).Norm(sublayer.Pre, s.Hidden))
	}
	return norms
}

// Mappings lists a block's inputs in the order that they are computed, experts by number.
// Each linear layer reads exactly one, and a Producer is a consumer of an earlier one.
func (s *Spec) Mappings(layer int) (mappings []Mapping) {
	for i, pre := range s.PreNorms(layer) {
		mappings = append(mappings, s.Blocks[layer][i].Branch.Mappings(s.blockPath(layer), pre)...)
	}
	return mappings
}

// Linears lists the linear layers that may be quantized, block by block and in the order of
// the Mappings. Routers, gates and the head are not among them.
func (s *Spec) Linears() []Linear {
	return slices.DeleteFunc(s.AllLinears(), func(l Linear) bool { return l.Role.StaysDense() })
}

// AllLinears is Linears with the layers that stay dense among them.
func (s *Spec) AllLinears() (linears []Linear) {
	for layer := range s.Blocks {
		linears = append(linears, s.blockLinears(layer)...)
	}
	return linears
}

func (s *Spec) blockLinears(layer int) (linears []Linear) {
	for _, mapping := range s.Mappings(layer) {
		linears = append(linears, mapping.Beside...)
		linears = append(linears, mapping.Routers...)
		linears = append(linears, mapping.Consumers...)
	}
	return linears
}

// BlockParameters lists one block's weights.
func (s *Spec) BlockParameters(layer int) (parameters []Parameter) {
	block := s.blockPath(layer)
	for _, sublayer := range s.Blocks[layer] {
		parameters = append(parameters, weightsOf(block.Norm(sublayer.Pre, s.Hidden))...)
		parameters = append(parameters, sublayer.Branch.Vectors(block)...)
		parameters = append(parameters, weightsOf(block.Norm(sublayer.Post, s.Hidden))...)
	}
	for _, linear := range s.blockLinears(layer) {
		parameters = append(parameters, linear.Weight())
		if linear.Bias {
			parameters = append(parameters, linear.bias())
		}
	}
	return parameters
}

// Parameters lists the model's weights. A tied head is not listed apart from the embedding.
func (s *Spec) Parameters() []Parameter {
	parameters := []Parameter{s.Embedding()}
	if s.PerLayerInputs != nil {
		table, projection, norm := s.PerLayerInputs.outside(s)
		parameters = append(parameters, table, projection, norm.Parameter())
	}
	for layer := range s.Blocks {
		parameters = append(parameters, s.BlockParameters(layer)...)
	}
	parameters = append(parameters, s.OutputNorm().Parameter())
	if !s.TiedEmbeddings && !s.Headless {
		parameters = append(parameters, s.Head())
	}
	return parameters
}

// IsSparse reports whether a block has experts.
func (s *Spec) IsSparse(layer int) bool { return s.Blocks[layer].mixture() != nil }

// Experts returns the settings that the model's mixtures of experts share, or nil if it has none.
func (s *Spec) Experts() *MixtureSpec {
	for _, block := range s.Blocks {
		if mixture := block.mixture(); mixture != nil {
			return mixture
		}
	}
	return nil
}

func (b BlockSpec) mixture() *MixtureSpec {
	for _, sublayer := range b {
		switch branch := sublayer.Branch.(type) {
		case MixtureSpec:
			return &branch
		case MLPAndExperts:
			return &branch.Mixture
		}
	}
	return nil
}
