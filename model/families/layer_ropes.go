package families

import "github.com/requant-project/requant/model/parts"

// layerRoPEs are those of a family whose full and sliding layers differ in them.
type layerRoPEs struct{ full, sliding parts.RoPE }

func (r layerRoPEs) forWindow(window int) parts.RoPE {
	if window > 0 {
		return r.sliding
	}
	return r.full
}

// ropeByLayerType reads rope_parameters, which transformers 5 nests by layer type, or the rope_scaling
// of transformers 4, which is for the full layers. Each theta serves where the config has none.
func (k *keys) ropeByLayerType(fullTheta, slidingTheta float64) layerRoPEs {
	for key := range get[map[string]any](k, "rope_parameters", nil) {
		if key != "full_attention" && key != "sliding_attention" {
			k.unsupported("rope_parameters that are not nested by layer type")
			return layerRoPEs{}
		}
	}
	// transformers 5 ignores both of these for such a family, and transformers 4 does not.
	if scaling := get(k, "rope_scaling", ropeObject{}); scaling.Kind == "" && scaling.OldKind != "" {
		k.unsupported("rope_scaling that has a type but no rope_type")
	}
	require[any](k, "original_max_position_embeddings", nil)

	byType := get[map[string]ropeObject](k, "rope_parameters", nil)
	scaled := get(k, "rope_scaling", byType["full_attention"]) // rope_scaling's keys overwrite the others
	return layerRoPEs{k.ropeFrom(scaled, fullTheta), k.ropeFrom(byType["sliding_attention"], slidingTheta)}
}
