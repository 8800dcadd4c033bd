package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

// ErrUnsupported marks a model that may be sound, but whose mathematics this package does not implement.
var ErrUnsupported = errors.New("the forward pass does not support")

// Limits that no real model nears, which keep sizes from overflowing.
const (
	maxLayers = 1 << 12
	maxWidth  = 1 << 24
)

// Config holds everything in a config.json that shapes the forward pass, with defaults filled in.
type Config struct {
	// Family is the model_type.
	Family                                   string
	Vocabulary, Hidden, Intermediate, Layers int
	Heads, KVHeads, HeadDim                  int
	NormEpsilon                              float64
	TiedEmbeddings                           bool
	QKVBias, OutputBias, MLPBias             bool
	// QKNorm normalizes each query and key head before it is rotated.
	QKNorm bool
	// Windows holds each layer's sliding window, zero where attention is full.
	Windows []int
	RoPE    RoPE
	// Latent is nil for ordinary attention. Otherwise HeadDim is the width of a query or key head.
	Latent *Latent
	// Experts is nil unless some layer has them.
	Experts *Experts
	// Headless marks a checkpoint that ends at its final norm, as embedding models do. Only ConfigOf sets it.
	Headless bool

	// isBaseClass says that the config names a class without a head, and isBare that the weights' names lack "model.".
	isBaseClass, isBare bool
	lastTables          atomic.Pointer[rotaryTables]
}

// ParseConfig reads a config as transformers 4 or 5 writes it. An architecture or a setting
// that the forward pass lacks gives ErrUnsupported, and a senseless value a refusal.
func ParseConfig(c *checkpoint.Config) (*Config, error) {
	var name string
	if _, err := c.Get("model_type", &name); err != nil {
		return nil, err
	}
	family, known := families[name]
	if name == "" {
		return nil, unsupported("a checkpoint without a model_type in %s", checkpoint.ConfigName)
	} else if !known {
		return nil, unsupported("model_type %q", name)
	}
	file, err := readConfigFile(c, family)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(file.checkSupported(name), file.checkSizes()); err != nil {
		return nil, err
	}
	config := &Config{
		Family:         name,
		Vocabulary:     file.Vocabulary,
		Hidden:         file.Hidden,
		Intermediate:   file.Intermediate,
		Layers:         file.Layers,
		Heads:          file.Heads,
		KVHeads:        firstSet(file.Heads, file.KVHeads),
		HeadDim:        firstSet(file.Hidden/file.Heads, file.HeadDim),
		NormEpsilon:    firstSet(1e-6, file.NormEpsilon),
		TiedEmbeddings: file.Tied,
		QKVBias:        family.qkvBias || family.attentionBias && file.AttentionBias,
		OutputBias:     family.attentionBias && file.AttentionBias,
		MLPBias:        family.mlpBias && file.MLPBias,
		QKNorm:         family.qkNorm,
		isBaseClass:    file.namesBaseClass(name),
	}
	if config.Windows, err = family.windows(file); err != nil {
		return nil, err
	}
	if config.RoPE, err = file.rope(); err != nil {
		return nil, err
	}
	if family.extend != nil {
		if err := family.extend(config, file); err != nil || file.err != nil {
			return nil, cmp.Or(file.err, err)
		}
	}
	if err := cmp.Or(config.Latent.check(), config.checkDerived(), config.settleExperts()); err != nil {
		return nil, err
	}
	return config, nil
}

// configFile holds the keys as they are written. A nil pointer is a key that is unset.
type configFile struct {
	// keys has the family's defaults filled in. err is the first fault in reading it.
	keys *checkpoint.Config
	err  error

	Architectures                                   []string
	Vocabulary, Hidden, Intermediate, Layers, Heads int
	KVHeads, HeadDim                                *int
	NormEpsilon                                     *float64
	Activation                                      string
	Tied, AttentionBias, MLPBias, Causal            bool
	PerLayer                                        map[string]any

	SlidingWindow    *int
	UseSlidingWindow bool
	MaxWindowLayers  int
	LayerTypes       []string

	MaxPositions, OriginalContext *float64
	RoPETheta, RotatedShare       *float64
	RoPEInterleaved               bool
	RoPE                          ropeObject
}

func readConfigFile(c *checkpoint.Config, family family) (*configFile, error) {
	c = c.Clone()
	for key, value := range family.defaults {
		// A null is not an absence: it turns a default window or head count off.
		if _, present := c.Raw(key); !present {
			if err := c.Set(key, value); err != nil {
				return nil, err
			}
		}
	}
	file := &configFile{keys: c, Activation: "silu", Causal: true}
	read := file.read
	read("architectures", &file.Architectures)
	read("vocab_size", &file.Vocabulary)
	read("hidden_size", &file.Hidden)
	read("intermediate_size", &file.Intermediate)
	read("num_hidden_layers", &file.Layers)
	read("num_attention_heads", &file.Heads)
	read("num_key_value_heads", &file.KVHeads)
	read("head_dim", &file.HeadDim)
	read("rms_norm_eps", &file.NormEpsilon)
	read("hidden_act", &file.Activation)
	read("tie_word_embeddings", &file.Tied)
	read("attention_bias", &file.AttentionBias)
	read("mlp_bias", &file.MLPBias)
	read("is_causal", &file.Causal)
	read("per_layer_config", &file.PerLayer)
	if family.window != neverWindowed {
		read("sliding_window", &file.SlidingWindow)
		read("use_sliding_window", &file.UseSlidingWindow)
		read("max_window_layers", &file.MaxWindowLayers)
		read("layer_types", &file.LayerTypes)
	}
	read("max_position_embeddings", &file.MaxPositions)
	read("original_max_position_embeddings", &file.OriginalContext)
	read("rope_theta", &file.RoPETheta)
	read("partial_rotary_factor", &file.RotatedShare)
	read("rope_interleaved", &file.RoPEInterleaved)

	var scaling map[string]any
	if read("rope_scaling", &scaling); len(scaling) > 0 {
		read("rope_scaling", &file.RoPE)
	} else {
		read("rope_parameters", &file.RoPE)
	}
	return file, file.err
}

func (file *configFile) read(key string, into any) {
	_, err := file.keys.Get(key, into)
	file.err = cmp.Or(file.err, err)
}

// valueOf returns a key's value, or fallback if that is absent or null.
func valueOf[T any](file *configFile, key string, fallback T) T {
	file.read(key, &fallback)
	return fallback
}

// requireValue reports a key that is set to anything but the one value that is implemented.
func requireValue[T comparable](file *configFile, key string, implemented T) error {
	if value := valueOf(file, key, implemented); value != implemented {
		return unsupported("%s %v", key, value)
	}
	return nil
}

// namesBaseClass reports whether the architecture is the family's own without a head, such as Qwen3MoeModel.
// Other classes that end in Model may attend in both directions.
func (file *configFile) namesBaseClass(family string) bool {
	base := strings.ReplaceAll(family, "_", "") + "Model"
	return slices.ContainsFunc(file.Architectures, func(class string) bool { return strings.EqualFold(class, base) })
}

func (file *configFile) checkSupported(family string) error {
	predictsTokens := func(class string) bool { return strings.HasSuffix(class, "ForCausalLM") }
	switch {
	case len(file.Architectures) > 0 && !slices.ContainsFunc(file.Architectures, predictsTokens) && !file.namesBaseClass(family):
		return unsupported("architecture %q", file.Architectures[0])
	case file.Activation != "silu" && file.Activation != "swish":
		return unsupported("hidden_act %q", file.Activation)
	case !file.Causal:
		return unsupported("attention that is not causal (is_causal)")
	case len(file.PerLayer) > 0:
		return unsupported("per_layer_config")
	}
	return nil
}

func (file *configFile) checkSizes() error {
	return cmp.Or(
		checkSize("vocab_size", file.Vocabulary, maxWidth),
		checkSize("hidden_size", file.Hidden, maxWidth),
		checkSize("intermediate_size", file.Intermediate, maxWidth),
		checkSize("num_hidden_layers", file.Layers, maxLayers),
		checkSize("num_attention_heads", file.Heads, maxWidth),
	)
}

func checkSize(key string, size, limit int) error {
	if size < 1 || size > limit {
		return refuseConfig("%s must be set to between 1 and %d, not %d", key, limit, size)
	}
	return nil
}

// checkDerived checks the values that defaults had a part in.
func (c *Config) checkDerived() error {
	switch {
	case c.KVHeads < 1 || c.Heads%c.KVHeads != 0:
		return refuseConfig("num_key_value_heads (%d) must divide num_attention_heads (%d)", c.KVHeads, c.Heads)
	case c.HeadDim < 1 || c.HeadDim%2 != 0:
		return refuseConfig("head_dim is %d, but must be positive and even", c.HeadDim)
	case c.HeadDim > tensor.MaxHeadDim:
		return unsupported("head_dim %d (the most is %d)", c.HeadDim, tensor.MaxHeadDim)
	case c.NormEpsilon < 0:
		return refuseConfig("rms_norm_eps is %v, but must not be negative", c.NormEpsilon)
	}
	return nil
}

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%w %s", ErrUnsupported, fmt.Sprintf(format, args...))
}

func refuseConfig(format string, args ...any) error {
	return job.Refuse("%s: %s", checkpoint.ConfigName, fmt.Sprintf(format, args...))
}
