package families

import (
	"cmp"
	"math"

	"github.com/requant-project/requant/model/parts"
)

// ropeObject is rope_scaling as transformers 4 writes it, or rope_parameters as 5 does.
type ropeObject struct {
	Kind            string   `json:"rope_type"`
	OldKind         string   `json:"type"`
	Theta           *float64 `json:"rope_theta"`
	Factor          *float64 `json:"factor"`
	OriginalContext *float64 `json:"original_max_position_embeddings"`
	RotatedShare    *float64 `json:"partial_rotary_factor"`
	LowFrequency    float64  `json:"low_freq_factor"`
	HighFrequency   float64  `json:"high_freq_factor"`
	BetaFast        float64  `json:"beta_fast"`
	BetaSlow        float64  `json:"beta_slow"`
	Truncate        *bool    `json:"truncate"`
	Amplitude       *float64 `json:"attention_factor"`
	Magnitude       float64  `json:"mscale"`
	MagnitudeAll    float64  `json:"mscale_all_dim"`

	ShortDivisors []float64 `json:"short_factor"`
	LongDivisors  []float64 `json:"long_factor"`

	QueryScaling  *float64 `json:"llama_4_scaling_beta"`
	FullLayers    any      `json:"full_attention"`
	SlidingLayers any      `json:"sliding_attention"`
}

func (k *keys) ropeObject() ropeObject {
	if len(get[map[string]any](k, "rope_scaling", nil)) > 0 {
		return get(k, "rope_scaling", ropeObject{})
	}
	return get(k, "rope_parameters", ropeObject{})
}

// rope reads the RoPE of a family in which all layers have the same.
func (k *keys) rope() parts.RoPE { return k.ropeFrom(k.ropeObject(), get(k, "rope_theta", 10000.0)) }

// partialRoPE reads the RoPE of a family that may turn only a share of each head. share serves if the config has none.
func (k *keys) partialRoPE(object ropeObject, headDim int, share float64) parts.RoPE {
	share = valueOr(object.RotatedShare, get(k, "partial_rotary_factor", share))
	whole := 1.0
	object.RotatedShare = &whole // the share is applied here, so ropeFrom need not refuse it
	rope := k.ropeFrom(object, get(k, "rope_theta", 10000.0))
	switch width := int(float64(headDim) * share); {
	case width < 2 || width > headDim || width%2 != 0:
		k.refuse("partial_rotary_factor is %v, but must leave an even part of a head of %d", share, headDim)
	case width < headDim:
		rope.Width = width
	}
	return rope
}

// ropeFrom completes an object from the config's other keys. theta serves if it has none of its own.
func (k *keys) ropeFrom(object ropeObject, theta float64) parts.RoPE {
	rope := parts.RoPE{
		Kind:      cmp.Or(object.Kind, object.OldKind, "default"),
		Theta:     valueOr(object.Theta, theta),
		Amplitude: 1,
	}
	// Multimodal RoPE gives a text token one position on all its axes, so mrope_section has no effect.
	if rope.Kind == "mrope" {
		rope.Kind = "default"
	}
	switch share := valueOr(object.RotatedShare, get(k, "partial_rotary_factor", 1.0)); {
	case share != 1:
		k.unsupported("partial_rotary_factor %v", share)
	case get(k, "rope_interleaved", false):
		k.unsupported("rope_interleaved")
	case object.QueryScaling != nil:
		k.unsupported("llama_4_scaling_beta")
	case object.FullLayers != nil || object.SlidingLayers != nil:
		k.unsupported("rope settings per layer type")
	case rope.Theta <= 1:
		k.refuse("rope_theta is %v, but must be above 1", rope.Theta)
	}
	if rope.Kind == "default" {
		return rope
	}

	longest := get(k, "max_position_embeddings", 0.0)
	original := get(k, "original_max_position_embeddings", valueOr(object.OriginalContext, longest))
	rope.Factor = valueOr(object.Factor, 0)
	switch rope.Kind {
	case "linear":
	case "dynamic":
		rope.Context = longest
	case "llama3":
		rope.Context = original
		rope.LowFrequency, rope.HighFrequency = object.LowFrequency, object.HighFrequency
	case "yarn":
		rope.Context = original
		rope.Factor = valueOr(object.Factor, longest/original)
		rope.BetaFast, rope.BetaSlow = cmp.Or(object.BetaFast, 32), cmp.Or(object.BetaSlow, 1)
		rope.Truncate = valueOr(object.Truncate, true)
		rope.Amplitude = valueOr(object.Amplitude, object.yarnAmplitude(rope.Factor))
	default:
		k.unsupported("rope type %q", rope.Kind)
	}
	k.checkScaling(rope)
	return rope
}

func yarnGrowth(factor, magnitude float64) float64 { return 1 + 0.1*magnitude*math.Log(max(factor, 1)) }

func (o ropeObject) yarnAmplitude(factor float64) float64 {
	if o.Magnitude != 0 && o.MagnitudeAll != 0 {
		return yarnGrowth(factor, o.Magnitude) / yarnGrowth(factor, o.MagnitudeAll)
	}
	return yarnGrowth(factor, 1)
}

func (k *keys) checkScaling(r parts.RoPE) {
	switch {
	case r.Kind != "linear" && r.Context < 1:
		k.refuse("%s rope needs a positive context length (max_position_embeddings or its original), not %v",
			r.Kind, r.Context)
	case r.Factor <= 0:
		k.refuse("%s rope needs a positive factor, not %v", r.Kind, r.Factor)
	case r.Kind == "llama3" && (r.LowFrequency <= 0 || r.HighFrequency < r.LowFrequency):
		k.refuse("llama3 rope needs 0 < low_freq_factor <= high_freq_factor, not %v and %v",
			r.LowFrequency, r.HighFrequency)
	case r.Kind == "yarn" && (r.BetaSlow <= 0 || r.BetaFast < r.BetaSlow):
		k.refuse("yarn rope needs 0 < beta_slow <= beta_fast, not %v and %v", r.BetaSlow, r.BetaFast)
	case !(r.Amplitude > 0) || math.IsInf(r.Amplitude, 0):
		k.refuse("%s rope needs a positive attention_factor, not %v", r.Kind, r.Amplitude)
	}
}

// valueOr returns the value that the config sets, or else fallback.
func valueOr[T any](value *T, fallback T) T {
	if value == nil {
		return fallback
	}
	return *value
}
