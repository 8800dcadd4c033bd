package format

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"github.com/requant-project/requant/codec"
)

// compressedWeights is the scheme of the weights in one of compressed-tensors' config_groups.
type compressedWeights struct {
	Type           string `json:"type"`
	Bits           int    `json:"num_bits"`
	Symmetric      *bool  `json:"symmetric"`
	GroupSize      int    `json:"group_size"`
	BlockStructure []int  `json:"block_structure"`
	// ActOrder is "group", or true in early versions, where groups are not consecutive columns.
	ActOrder any `json:"actorder"`
}

func (w *compressedWeights) isSymmetric() bool { return w.Symmetric == nil || *w.Symmetric }

func (w *compressedWeights) hasActOrder() bool { return w.ActOrder == "group" || w.ActOrder == true }

// compressedSchemes has a function for each format that compressed-tensors can hold. If a scheme is
// its own, the function records it in the settings and reports true.
var compressedSchemes = []func(quantizationConfig, *compressedWeights, *quantization) bool{
	readFP8Scheme,
	readInt4Scheme,
	readInt8Scheme,
}

func readCompressedTensors(config quantizationConfig, settings *quantization) string {
	if len(config.Transforms) > 0 {
		return "compressed-tensors transforms"
	}
	if format := config.Sparsity.Format; format != "" && format != "dense" {
		return "compressed-tensors " + format
	}
	for _, name := range slices.Sorted(maps.Keys(config.Groups)) {
		weights := config.Groups[name].Weights
		isKnown := weights == nil // the group quantizes only activations
		for _, read := range compressedSchemes {
			isKnown = isKnown || read(config, weights, settings)
		}
		if !isKnown {
			return fmt.Sprintf("compressed-tensors %s (%s%d)", config.Format, weights.Type, weights.Bits)
		}
	}
	return ""
}

// shapeRecord returns the bytes of a packed matrix's weight_shape.
func shapeRecord(w *codec.Weight) []byte {
	rows := binary.LittleEndian.AppendUint64(nil, uint64(w.Shape[0]))
	return binary.LittleEndian.AppendUint64(rows, uint64(w.Shape[1]))
}
