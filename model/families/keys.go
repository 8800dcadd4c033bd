package families

import (
	"cmp"
	"fmt"
	"math"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// Limits that no real model nears, which keep sizes from overflowing.
const (
	maxLayers = 1 << 12
	maxWidth  = 1 << 24
)

// keys reads a config that has its family's defaults filled in. It keeps the first error, so that
// a family can read on without checking each value.
type keys struct {
	config *checkpoint.Config
	err    error
}

func newKeys(config *checkpoint.Config, defaults map[string]any) *keys {
	k := &keys{config: config.Clone()}
	for key, value := range defaults {
		if _, present := config.Raw(key); !present {
			k.fail(k.config.Set(key, value))
		}
	}
	return k
}

// get returns a key's value, or fallback if that is absent or null.
func get[T any](k *keys, key string, fallback T) T {
	_, err := k.config.Get(key, &fallback)
	k.fail(err)
	if number, isFloat := any(fallback).(float64); isFloat && (math.IsNaN(number) || math.IsInf(number, 0)) {
		k.refuse("%s is %v, but must be finite", key, number)
	}
	return fallback
}

// require reports a key that is set to anything but the one value that is implemented.
func require[T comparable](k *keys, key string, implemented T) {
	if value := get(k, key, implemented); value != implemented {
		k.unsupported("%s %v", key, value)
	}
}

func (k *keys) fail(err error) { k.err = cmp.Or(k.err, err) }

// unsupported names a setting that is not implemented.
func (k *keys) unsupported(format string, args ...any) { k.fail(unsupported(format, args...)) }

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%w %s", ErrUnsupported, fmt.Sprintf(format, args...))
}

// refuse rejects a value that makes no sense.
func (k *keys) refuse(format string, args ...any) {
	k.fail(job.Refuse("%s: %s", checkpoint.ConfigName, fmt.Sprintf(format, args...)))
}

// size reads a key that must lie between 1 and limit.
func (k *keys) size(key string, fallback, limit int) int {
	return k.checkSize(key, get(k, key, fallback), limit)
}

// positive reads a multiplier.
func (k *keys) positive(key string, fallback float64) float64 {
	value := get(k, key, fallback)
	if value <= 0 {
		k.refuse("%s is %v, but must be positive", key, value)
	}
	return value
}

// perLayer reads a list that has an entry for each layer. Without one, fallback gives the entries.
func perLayer[T any](k *keys, key string, layers int, fallback func(layer int) T) []T {
	values := get[[]T](k, key, nil)
	if len(values) >= layers { // loaders ignore the rest, which a model that was cut short may keep
		return values
	}
	if values != nil {
		k.refuse("%s has %d entries for %d layers", key, len(values), layers)
	}
	values = make([]T, layers)
	for layer := range values {
		values[layer] = fallback(layer)
	}
	return values
}

// checkSize returns 1 for a size that it refuses, so that the caller can go on.
func (k *keys) checkSize(key string, size, limit int) int {
	if size < 1 || size > limit {
		k.refuse("%s must be set to between 1 and %d, not %d", key, limit, size)
		return 1
	}
	return size
}

// sizes reads the keys that all families share.
func (k *keys) sizes(modelType string) *parts.Config {
	c := &parts.Config{
		Family:         modelType,
		Vocabulary:     k.size("vocab_size", 0, maxWidth),
		Hidden:         k.size("hidden_size", 0, maxWidth),
		Intermediate:   k.size("intermediate_size", 0, maxWidth),
		Layers:         k.size("num_hidden_layers", 0, maxLayers),
		Heads:          k.size("num_attention_heads", 0, maxWidth),
		NormEpsilon:    get(k, "rms_norm_eps", 1e-6),
		TiedEmbeddings: get(k, "tie_word_embeddings", false),
	}
	c.KVHeads = get(k, "num_key_value_heads", c.Heads)
	c.HeadDim = get(k, "head_dim", c.Hidden/c.Heads)
	if c.NormEpsilon < 0 {
		k.refuse("rms_norm_eps is %v, but must not be negative", c.NormEpsilon)
	}
	return c
}

// attention returns a layer's grouped-query attention, and checks its sizes.
func (k *keys) attention(c *parts.Config, layer int) parts.AttentionSpec {
	if c.KVHeads < 1 || c.Heads%c.KVHeads != 0 {
		k.refuse("num_key_value_heads (%d) must divide num_attention_heads (%d)", c.KVHeads, c.Heads)
	}
	k.checkHeadDim(c.HeadDim)
	return c.Attention(layer)
}

// biasedAttention is attention with biases under attention_bias.
func (k *keys) biasedAttention(c *parts.Config, layer int) parts.AttentionSpec {
	attention := k.attention(c, layer)
	attention.QKVBias = get(k, "attention_bias", false)
	attention.OutputBias = attention.QKVBias
	return attention
}

// normedAttention is biasedAttention with a norm on each query and key head.
func (k *keys) normedAttention(c *parts.Config, layer int) parts.AttentionSpec {
	attention := k.biasedAttention(c, layer)
	attention.QueryNorm, attention.KeyNorm = c.Norm("q_norm"), c.Norm("k_norm")
	return attention
}

func (k *keys) checkHeadDim(width int) {
	if width < 1 || width%2 != 0 {
		k.refuse("head_dim is %d, but must be positive and even", width)
	} else if width > tensor.MaxHeadDim {
		k.unsupported("head_dim %d (the most is %d)", width, tensor.MaxHeadDim)
	}
}

// mlp returns the MLP of a family whose activation is hidden_act.
func (k *keys) mlp(c *parts.Config) parts.MLPSpec {
	k.requireSiLU("hidden_act")
	return c.MLP()
}

func (k *keys) requireSiLU(key string) {
	if activation := get(k, key, "silu"); activation != "silu" && activation != "swish" {
		k.unsupported("%s %q", key, activation)
	}
}
