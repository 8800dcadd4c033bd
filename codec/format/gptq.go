package format

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
)

// gptqV1Bias is what the first GPTQ format subtracts from each word of zero points.
const gptqV1Bias = 0x11111111

// moduleOverride is an entry of GPTQModel's dynamic or auto-round's extra_config.
type moduleOverride struct {
	GroupSize *int  `json:"group_size"`
	Symmetric *bool `json:"sym"`
	ActOrder  *bool `json:"desc_act"`
}

func readGPTQ(config quantizationConfig, settings *quantization) string {
	switch layout := strings.ToLower(cmp.Or(config.CheckpointFormat, config.Format, "gptq")); {
	case config.IsMarlin:
		return "gptq in the marlin layout"
	case layout == "gptq":
		settings.Int4.zeroBias, settings.Int4.otherLabel = gptqV1Bias, `"checkpoint_format": "gptq_v2"`
	case layout == "gptq_v2":
		settings.Int4.otherLabel = `"checkpoint_format": "gptq"`
	default:
		return "gptq in the " + layout + " layout"
	}
	settings.Int4.find, settings.Int4.needsGroupIndex = findGPTQ, config.ActOrder && !config.StaticGroups
	return readOverridden(config, config.Dynamic, settings)
}

func readAutoRound(config quantizationConfig, settings *quantization) string {
	switch {
	case !strings.HasPrefix(cmp.Or(config.DataType, "int"), "int"):
		return "auto-round " + config.DataType
	case len(config.Rotation) > 0 || len(config.SpinQuant) > 0:
		return "auto-round with rotations"
	}
	int4 := &settings.Int4
	switch packing := cmp.Or(config.PackingFormat, "auto"); packing {
	case "auto", "auto_round:auto_gptq", "auto_round:gptq":
		int4.find, int4.zeroBias, int4.otherLabel = findGPTQ, gptqV1Bias, `"packing_format": "auto_round"`
	case "auto_round", "auto_round:gptqmodel":
		int4.find, int4.otherLabel = findGPTQ, `"packing_format": "auto_round:auto_gptq"`
	case "auto_round:auto_awq", "auto_round:awq":
		int4.find = findGEMM
	default:
		return "auto-round in the " + packing + " packing"
	}
	return readOverridden(config, config.ExtraConfig, settings)
}

// readOverridden is readTransposed for a config in which modules can have settings of their own. The patterns that
// choose them are not matched: a module's tensors show which settings it has, and whether it is quantized at all.
func readOverridden(config quantizationConfig, overrides map[string]moduleOverride, settings *quantization) string {
	unknown := readTransposed(config, settings)
	int4 := &settings.Int4
	int4.someSymmetric, int4.someAsymmetric = config.Symmetric, !config.Symmetric
	for _, pattern := range slices.Sorted(maps.Keys(overrides)) {
		override := overrides[pattern]
		if override.GroupSize != nil && !slices.Contains(int4.groupSizes, *override.GroupSize) {
			int4.groupSizes = append(int4.groupSizes, *override.GroupSize)
		}
		if override.Symmetric != nil {
			int4.someSymmetric = int4.someSymmetric || *override.Symmetric
			int4.someAsymmetric = int4.someAsymmetric || !*override.Symmetric
		}
		if override.ActOrder != nil && !*override.ActOrder {
			int4.needsGroupIndex = false
		}
	}
	return unknown
}

func findGPTQ(c *companions, settings int4Settings) (*codec.Weight, error) {
	codes := c.parts[0]
	rows, columns := codes.Shape[1], codes.Shape[0]*codesPerWord
	if rows%codesPerWord != 0 {
		return nil, codec.Refuse(codes, "has %d outputs, which is no multiple of 8", rows)
	}
	storage := transposedStorage(c, settings, quant.ByColumns, zeroWords{rows, 0, true, nibblesInOrder}, columns)
	storage.groupIndex = c.groupIndex(gptqGroups, settings, storage.groupSize, columns)
	if settings.someSymmetric {
		storage.zeros = settings.refuseShiftedZeros(storage.zeros, codes)
	}
	return c.weight(NameGPTQ, storage, storage.scales, rows, columns)
}

// Tools have written each of GPTQ's two formats under the other's label. They differ only in that the first stores
// every zero point less one, so a wrong label shifts all weights by one step.

// mislabelledShift is what a wrong label would add to every zero point.
func (s int4Settings) mislabelledShift() int {
	if s.zeroBias != 0 {
		return 1
	}
	return -1
}

func (s int4Settings) refuseLabel(codes *safetensors.Tensor, evidence string) error {
	return codec.Refuse(codes, "has zero points in the other GPTQ format than the config says: %s; "+
		"set %s in the quantization config", evidence, s.otherLabel)
}

// refuseShiftedZeros wraps the reading of zero points that should all be 8.
func (s int4Settings) refuseShiftedZeros(read zerosReader, codes *safetensors.Tensor) zerosReader {
	shifted := []byte{byte(symmetricZero + s.mislabelledShift())}
	return func() ([]byte, error) {
		zeros, err := read()
		if err == nil && bytes.Count(zeros, shifted) == len(zeros) {
			return nil, s.refuseLabel(codes, "they are symmetric, yet all one off 8")
		}
		return zeros, err
	}
}

// checkGPTQLabel finds a wrong label even where groups are asymmetric. A weight's mean is near zero, and a
// wrong label moves it by a whole step. The label is blamed only if all the sampled weights show that.
func checkGPTQLabel(weights []*codec.Weight, settings int4Settings) error {
	const sampledWeights, tolerance = 2, 0.3
	var sampled []*codec.Weight
	for _, weight := range weights {
		if weight.Format == NameGPTQ && len(sampled) < sampledWeights {
			sampled = append(sampled, weight)
		}
	}
	for _, weight := range sampled {
		mean, standardError, err := meanStep(weight)
		if err != nil || math.Abs(mean+float64(settings.mislabelledShift()))+2*standardError > tolerance {
			return err
		}
	}
	if len(sampled) == 0 {
		return nil
	}
	return settings.refuseLabel(sampled[0].Parts[0], "its weights are on average one step off zero")
}

// meanStep returns the mean of code less zero point over a GPTQ weight's first inputs.
func meanStep(w *codec.Weight) (mean, standardError float64, err error) {
	const sampledWords = 16
	defer w.Release()
	storage, outputs := w.Storage.(int4Storage), w.Shape[0]
	zeros, err := storage.zeros()
	if err != nil {
		return 0, 0, err
	}
	groups, groupCount := storage.groups(), len(zeros)/outputs
	words := w.Parts[0].Rows(0, min(sampledWords, w.Parts[0].Shape[0])).Copy()
	inputs := len(words) / 4 / outputs * codesPerWord
	var sum, squares float64
	for output := range outputs {
		steps := 0
		for input := range inputs {
			group := input / storage.groupSize
			if groups != nil {
				group = min(max(int(groups[input]), 0), groupCount-1) // decoding refuses one out of range
			}
			word := binary.LittleEndian.Uint32(words[4*(input/codesPerWord*outputs+output):])
			steps += int(word>>(4*(input%codesPerWord))&15) - int(zeros[output*groupCount+group])
		}
		rowMean := float64(steps) / float64(inputs)
		sum += rowMean
		squares += rowMean * rowMean
	}
	mean = sum / float64(outputs)
	variance := max(squares/float64(outputs)-mean*mean, 0)
	return mean, math.Sqrt(variance / float64(outputs)), nil
}
