package llamacpp

import (
	"errors"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/gguf"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/quant"
)

// llama.cpp has keys for linear and yarn scaling. For llama3 scaling it reads a tensor that divides each frequency.
// The settings cannot be recovered from that tensor, so they are kept under keys that llama.cpp does not read.
const ropeDivisorsName = "rope_freqs.weight"

// scalingKeys maps the keys under the architecture's name to those of rope_scaling.
var scalingKeys = map[string]string{
	"rope.scaling.type": "rope_type", "rope.scaling.factor": "factor",
	"rope.scaling.original_context_length": "original_max_position_embeddings",
	"rope.llama3.factor":                   "factor",
	"rope.llama3.original_context_length":  "original_max_position_embeddings",
	"rope.llama3.low_freq_factor":          "low_freq_factor", "rope.llama3.high_freq_factor": "high_freq_factor",
}

// describeScaling leaves out whatever llama.cpp has no key for. describeModel finds that it is missing.
func describeScaling(rope model.RoPE) gguf.Metadata {
	factor, context := float32(rope.Factor), uint32(rope.Context)
	switch rope.Kind {
	case "linear":
		return gguf.Metadata{"rope.scaling.type": rope.Kind, "rope.scaling.factor": factor}
	case "yarn":
		return gguf.Metadata{
			"rope.scaling.type": rope.Kind, "rope.scaling.factor": factor, "rope.scaling.original_context_length": context,
		}
	case "llama3":
		return gguf.Metadata{
			"rope.llama3.factor": factor, "rope.llama3.original_context_length": context,
			"rope.llama3.low_freq_factor":  float32(rope.LowFrequency),
			"rope.llama3.high_freq_factor": float32(rope.HighFrequency),
		}
	}
	return nil
}

// completeScaling gives a rope_scaling that was read through scalingKeys the rope_type that transformers expects.
func completeScaling(scaling map[string]any) map[string]any {
	switch {
	case scaling["low_freq_factor"] != nil:
		scaling["rope_type"] = "llama3"
	case scaling["rope_type"] == nil:
		scaling["rope_type"] = "linear"
	case scaling["rope_type"] == "none":
		return nil
	}
	return scaling
}

// ropeDivisors returns what llama3 scaling divides each frequency by, or nil for any other RoPE.
func ropeDivisors(attention parts.AttentionSpec) (divisors []float32) {
	if attention.RoPE.Kind != "llama3" {
		return nil
	}
	// A pair's frequency is its angle at position 1.
	pairs := attention.HeadDim / 2
	cos, sin := attention.RoPE.Tables(2, attention.HeadDim)
	for pair := range pairs {
		plain := math.Pow(attention.RoPE.Theta, -float64(pair)/float64(pairs))
		scaled := math.Atan2(float64(sin[pairs+pair]), float64(cos[pairs+pair]))
		divisors = append(divisors, float32(plain/scaled))
	}
	return divisors
}

// takeRopeDivisors checks a file's tensor of divisors against its metadata, and takes it out of the model.
func takeRopeDivisors(stored *codec.Model, attention parts.AttentionSpec) error {
	var found []float32
	if weight, has := stored.Weight(ropeDivisorsName); has {
		decoder, err := weight.Decoder()
		if err != nil {
			return err
		}
		found = make([]float32, min(weight.Elements(), attention.HeadDim))
		decoder.Decode(quant.Fast, found, 0)
		stored.Drop("follows from the config", weight)
	}
	isClose := func(a, b float32) bool { return math.Abs(float64(a/b)-1) < 1e-5 }
	if !slices.EqualFunc(found, ropeDivisors(attention), isClose) {
		return errors.New("requant cannot read its RoPE scaling: the metadata does not describe " + ropeDivisorsName)
	}
	return nil
}
