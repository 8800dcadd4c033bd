package llamacpp

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/gguf"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/model/parts"
)

// architectures maps a model_type to llama.cpp's architecture, whose name is the model_type that it is read back as.
var architectures = map[string]string{"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}

const architectureKey = "general.architecture"

// configKeys maps the keys under the architecture's name to those of config.json.
var configKeys = map[string]string{
	"block_count": "num_hidden_layers", "context_length": "max_position_embeddings", "vocab_size": "vocab_size",
	"embedding_length": "hidden_size", "feed_forward_length": "intermediate_size",
	"attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
	"attention.key_length": "head_dim", "attention.value_length": "head_dim", "rope.dimension_count": "head_dim",
	"attention.layer_norm_rms_epsilon": "rms_norm_eps", "rope.freq_base": "rope_theta",
}

// description is one model in the terms of both libraries.
type description struct {
	metadata  gguf.Metadata
	config    *checkpoint.Config
	spec      *model.Spec
	attention parts.AttentionSpec
	// names maps the names of the spec's parameters to llama.cpp's.
	names map[string]string
}

func newDescription(spec *model.Spec) *description {
	attention, _ := spec.Blocks[0][0].Branch.(parts.AttentionSpec) // each of the architectures starts with one
	return &description{spec: spec, attention: attention, names: tensorNames(spec)}
}

// isInterleaved reports whether llama.cpp pairs neighbouring rows of a tensor for RoPE, and not a head's two halves.
func (d *description) isInterleaved(name string) bool {
	isRotated := strings.Contains(name, ".attn_q.") || strings.Contains(name, ".attn_k.")
	return isRotated && d.metadata[architectureKey] == "llama"
}

// describeModel writes a source's config as metadata. It then reads that back, and refuses the source unless
// it gives the same model, so that no setting can be lost unnoticed.
func describeModel(source *codec.Model) (*description, error) {
	var modelType string
	_, _ = source.Checkpoint.Config.Get("model_type", &modelType) // a value that is not a string names no family
	if architectures[modelType] == "" {
		return nil, job.Refuse("--to gguf takes a config.json whose model_type is one of %s, and not %q",
			strings.Join(slices.Sorted(maps.Keys(architectures)), ", "), modelType)
	}
	spec, err := model.SpecOf(source)
	if errors.Is(err, model.ErrUnsupported) {
		return nil, job.Refuse("--to gguf has to understand the whole config, and %w", err)
	}
	if err != nil {
		return nil, err
	}
	if spec.Headless {
		return nil, job.Refuse("--to gguf takes a model that predicts tokens, and this one has no head for that")
	}
	d := newDescription(spec)
	written := map[string]bool{}
	for _, weight := range source.Weights() {
		if d.names[weight.Name] == "" && !strings.HasSuffix(weight.Name, ".inv_freq") {
			return nil, weight.Refuse("has no place in llama.cpp's %s architecture", architectures[modelType])
		}
		written[d.names[weight.Name]] = true
	}
	context := uint32(2048) // the least that transformers assumes
	if _, err := source.Checkpoint.Config.Get("max_position_embeddings", &context); err != nil {
		return nil, err
	}
	d.setMetadata(architectures[modelType], context)
	readBack, err := readDescription(d.metadata, func(name string) bool { return written[name] })
	if err != nil {
		return nil, job.Refuse("GGUF cannot describe this model: %w", err)
	}
	if differences := spec.Diff(readBack.spec); len(differences) > 0 {
		return nil, job.Refuse("llama.cpp would run another model than the source (source vs GGUF): %s",
			strings.Join(differences, "; "))
	}
	return d, nil
}

func (d *description) setMetadata(architecture string, context uint32) {
	mlp, _ := d.spec.Blocks[0][1].Branch.(parts.MLPSpec)
	headDim := uint32(d.attention.HeadDim)
	settings := gguf.Metadata{
		"block_count": uint32(d.spec.Layers), "context_length": context, "vocab_size": uint32(d.spec.Vocabulary),
		"embedding_length": uint32(d.spec.Hidden), "feed_forward_length": uint32(mlp.Width),
		"attention.head_count": uint32(d.attention.Heads), "attention.head_count_kv": uint32(d.attention.KVHeads),
		"attention.key_length": headDim, "attention.value_length": headDim, "rope.dimension_count": headDim,
		"attention.layer_norm_rms_epsilon": float32(d.spec.FinalNorm.Epsilon),
		"rope.freq_base":                   float32(d.attention.RoPE.Theta),
	}
	maps.Copy(settings, describeScaling(d.attention.RoPE))
	d.metadata = gguf.Metadata{architectureKey: architecture, "general.quantization_version": uint32(2)}
	for key, value := range settings {
		d.metadata[architecture+"."+key] = value
	}
}

// readDescription makes a config of a file's metadata and the names of its tensors. It refuses any setting
// of the architecture that it does not know.
func readDescription(metadata gguf.Metadata, has func(tensor string) bool) (*description, error) {
	architecture, _ := metadata[architectureKey].(string)
	if parts, _ := metadata["split.count"].(uint16); parts > 1 {
		return nil, fmt.Errorf("it is one of %d parts; join them with llama-gguf-split --merge", parts)
	}
	if architecture == "" || architectures[architecture] != architecture {
		return nil, fmt.Errorf("requant cannot read llama.cpp's architecture %.40q", architecture)
	}
	keys, scaling := map[string]any{}, map[string]any{}
	for _, fullKey := range slices.Sorted(maps.Keys(metadata)) {
		key, isSetting := strings.CutPrefix(fullKey, architecture+".")
		switch value, earlier := metadata[fullKey], keys[configKeys[key]]; {
		case !isSetting:
		case scalingKeys[key] != "":
			scaling[scalingKeys[key]] = value
		case configKeys[key] == "" || earlier != nil && fmt.Sprint(earlier) != fmt.Sprint(value):
			return nil, fmt.Errorf("requant cannot read a model whose %.80s is %.40s", fullKey, fmt.Sprint(value))
		default:
			keys[configKeys[key]] = value
		}
	}
	tokens, _ := metadata[tokenizerPrefix+"tokens"].([]string)
	keys["vocab_size"] = cmp.Or[any](keys["vocab_size"], len(tokens))
	keys["model_type"], keys["tie_word_embeddings"] = architecture, !has("output.weight")
	if architecture == "llama" {
		keys["attention_bias"], keys["mlp_bias"] = has("blk.0.attn_q.bias"), has("blk.0.ffn_up.bias")
	}
	if len(scaling) > 0 {
		keys["rope_scaling"] = completeScaling(scaling)
	}
	text, err := json.Marshal(keys)
	if err != nil {
		return nil, fmt.Errorf("its metadata is damaged: %w", err)
	}
	config, err := checkpoint.ParseConfig(text)
	if err != nil {
		return nil, err
	}
	spec, err := model.ParseConfig(config)
	if err != nil {
		return nil, fmt.Errorf("read as a config, its metadata is wrong: %w", err)
	}
	d := newDescription(spec)
	d.metadata, d.config = metadata, config
	return d, nil
}
