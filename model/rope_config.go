package model

import (
	"cmp"
	"math"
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

	QueryScaling  any `json:"llama_4_scaling_beta"`
	Sections      any `json:"mrope_section"`
	FullLayers    any `json:"full_attention"`
	SlidingLayers any `json:"sliding_attention"`
}

func (file *configFile) rope() (RoPE, error) {
	object := file.RoPE
	rope := RoPE{
		Kind:      cmp.Or(object.Kind, object.OldKind, "default"),
		Theta:     firstSet(10000, object.Theta, file.RoPETheta),
		Amplitude: 1,
	}
	switch share := firstSet(1, object.RotatedShare, file.RotatedShare); {
	case share != 1:
		return rope, unsupported("partial_rotary_factor %v", share)
	case file.RoPEInterleaved:
		return rope, unsupported("rope_interleaved")
	case object.QueryScaling != nil:
		return rope, unsupported("llama_4_scaling_beta")
	case object.Sections != nil:
		return rope, unsupported("mrope_section")
	case object.FullLayers != nil || object.SlidingLayers != nil:
		return rope, unsupported("rope settings per layer type")
	case rope.Theta <= 1:
		return rope, refuseConfig("rope_theta is %v, but must be above 1", rope.Theta)
	}
	if rope.Kind == "default" {
		return rope, nil
	}

	longest := firstSet(0, file.MaxPositions)
	original := firstSet(longest, file.OriginalContext, object.OriginalContext)
	rope.Factor = firstSet(0, object.Factor)
	switch rope.Kind {
	case "linear":
	case "dynamic":
		rope.Context = longest
	case "llama3":
		rope.Context = original
		rope.LowFrequency, rope.HighFrequency = object.LowFrequency, object.HighFrequency
	case "yarn":
		rope.Context = original
		rope.Factor = firstSet(longest/original, object.Factor)
		rope.BetaFast, rope.BetaSlow = cmp.Or(object.BetaFast, 32), cmp.Or(object.BetaSlow, 1)
		rope.Truncate = firstSet(true, object.Truncate)
		rope.Amplitude = firstSet(object.yarnAmplitude(rope.Factor), object.Amplitude)
	default:
		return rope, unsupported("rope type %q", rope.Kind)
	}
	return rope, rope.checkScaling()
}

func yarnGrowth(factor, magnitude float64) float64 { return 1 + 0.1*magnitude*math.Log(max(factor, 1)) }

func (o ropeObject) yarnAmplitude(factor float64) float64 {
	if o.Magnitude != 0 && o.MagnitudeAll != 0 {
		return yarnGrowth(factor, o.Magnitude) / yarnGrowth(factor, o.MagnitudeAll)
	}
	return yarnGrowth(factor, 1)
}

// sharpness is what latent attention multiplies its scores by, to make up for a stretched context.
func (o ropeObject) sharpness(rope RoPE) float64 {
	growth := yarnGrowth(rope.Factor, o.MagnitudeAll)
	return growth * growth
}

func (r RoPE) checkScaling() error {
	switch {
	case r.Kind != "linear" && r.Context < 1:
		return refuseConfig("%s rope needs a positive context length (max_position_embeddings or its original), not %v", r.Kind, r.Context)
	case r.Factor <= 0:
		return refuseConfig("%s rope needs a positive factor, not %v", r.Kind, r.Factor)
	case r.Kind == "llama3" && (r.LowFrequency <= 0 || r.HighFrequency < r.LowFrequency):
		return refuseConfig("llama3 rope needs 0 < low_freq_factor <= high_freq_factor, not %v and %v", r.LowFrequency, r.HighFrequency)
	case r.Kind == "yarn" && (r.BetaSlow <= 0 || r.BetaFast < r.BetaSlow):
		return refuseConfig("yarn rope needs 0 < beta_slow <= beta_fast, not %v and %v", r.BetaSlow, r.BetaFast)
	case !(r.Amplitude > 0) || math.IsInf(r.Amplitude, 0):
		return refuseConfig("yarn rope needs a positive attention_factor, not %v", r.Amplitude)
	}
	return nil
}

// firstSet returns the first value that the config sets, or else fallback.
func firstSet[T any](fallback T, values ...*T) T {
	if value := cmp.Or(values...); value != nil {
		return *value
	}
	return fallback
}
