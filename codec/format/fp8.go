package format

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// NameFP8 is the Format of E4M3 weights, whatever their scales.
const NameFP8 = "fp8-e4m3"

var fp8Formats = map[safetensors.DType]struct {
	name   string
	format quant.FP8Format
}{
	safetensors.F8E4M3:     {NameFP8, quant.E4M3},
	safetensors.F8E5M2:     {"fp8-e5m2", quant.E5M2},
	safetensors.F8E4M3FNUZ: {"fp8-e4m3fnuz", quant.E4M3FNUZ},
	safetensors.F8E5M2FNUZ: {"fp8-e5m2fnuz", quant.E5M2FNUZ},
}

// scaleNames lists where producers put a weight's scale. All of them multiply, "_inv" included.
func scaleNames(weight string) []string {
	names := []string{weight + "_scale_inv", weight + "_scale", weight + "_weight_scale"}
	if module, found := strings.CutSuffix(weight, codec.WeightSuffix); found {
		names = append(names, module+".scale", module+".qscale_weight")
	}
	return names
}

// fp8Storage is a weight of FP8 codes whose second part is its scale.
type fp8Storage struct {
	format            quant.FP8Format
	scaleShape, block []int
}

var fp8Traits = codec.Traits{Bits: 8, Limits: eightBitLimits}

func (fp8Storage) Traits() codec.Traits { return fp8Traits }

func readFP8Scheme(_ quantizationConfig, weights *compressedWeights, settings *quantization) bool {
	switch {
	case weights.Type != "float" || weights.Bits != 8:
		return false
	case weights.BlockStructure != nil:
		settings.Blocks = append(settings.Blocks, weights.BlockStructure)
	case weights.GroupSize > 0:
		settings.Blocks = append(settings.Blocks, []int{1, weights.GroupSize})
	}
	return true
}

func findFP8(codes *safetensors.Tensor, parts *claims, settings quantization) (*codec.Weight, error) {
	kind, isFP8 := fp8Formats[codes.DType]
	// NVFP4 keeps its scales in FP8, and is refused by its other tensors.
	if !isFP8 || endsWithAny(codes.Name, weightScales) {
		return nil, nil
	}
	var scale *safetensors.Tensor
	for _, name := range scaleNames(codes.Name) {
		found, exists := parts.Tensor(name)
		if !exists {
			continue
		}
		if scale != nil {
			return nil, codec.Refuse(codes, "has two scales, %s and %s", scale.Name, name)
		}
		scale = found
	}
	if scale == nil {
		return nil, codec.Refuse(codes, "is %s but has no scale: no shard holds %s_scale_inv or %[2]s_scale",
			codes.DType, codes.Name)
	}
	if _, isFloat := codec.FloatDType(scale.DType); !isFloat && !isExponent(scale) {
		return nil, codec.Refuse(scale, "is %s, which is no type for a scale", scale.DType)
	}
	storage := fp8Storage{format: kind.format}
	var err error
	storage.scaleShape, storage.block, err = fitGrid(codes.Shape, scaleAxes(codes, scale.Shape, settings), settings.Blocks)
	if err != nil {
		hint := ""
		if len(settings.Blocks) == 0 {
			hint = "; block scales need quantization_config.weight_block_size in config.json"
		}
		return nil, codec.Refuse(codes, "does not fit its scale %s: %v%s", scale.Name, err, hint)
	}
	weight := &codec.Weight{
		Name: codes.Name, Shape: codes.Shape, DType: settings.dtype, Format: kind.name,
		Parts: []*safetensors.Tensor{codes, scale}, Storage: storage,
	}
	return weight, parts.claim(codes, scale)
}

// scaleAxes lines a scale's shape up with the weight's axes, where a producer stores it otherwise.
func scaleAxes(codes *safetensors.Tensor, scale []int, settings quantization) []int {
	rank := len(codes.Shape)
	switch {
	case (safetensors.Info{Shape: scale}).Elements() == 1 && len(scale) != rank:
		return nil
	case rank == 2 && len(scale) == 4 && scale[1] == 1 && scale[3] == 1:
		return []int{scale[0], scale[2]} // ModelOpt pads its grid with axes of length one
	case rank == 3 && len(scale) == 3 && scale[2] == 1 && settings.Method == "fbgemm_fp8":
		// These experts are [experts, inputs, outputs], with a scale for each output even where it is declared as a column.
		return []int{scale[0], 1, scale[1]}
	}
	return scale
}

// fitGrid picks the block, of those that the config names, with which a scale covers a
// weight; else no block, as for row and tensor scales. It never infers a block from shapes.
func fitGrid(weight, scale []int, blocks [][]int) (scaleShape, chosen []int, err error) {
	var misfit error
	for _, block := range blocks {
		if len(scale) != len(weight) {
			break
		}
		if err := quant.CheckScaleGrid(weight, scale, block); err != nil {
			misfit = err
			continue
		}
		if chosen != nil && !cutAlike(scale, chosen, block) {
			return nil, nil, fmt.Errorf("scale of shape %v fits weight of shape %v in blocks of both %v and %v",
				scale, weight, chosen, block)
		}
		chosen = block
	}
	if chosen != nil {
		return scale, chosen, nil
	}
	if err := quant.CheckScaleGrid(weight, scale, nil); err != nil {
		return nil, nil, cmp.Or(misfit, err)
	}
	return scale, nil, nil
}

// cutAlike reports whether two blocks differ only along axes that have a single scale.
func cutAlike(scale, a, b []int) bool {
	if len(a) != len(b) {
		return false
	}
	for i, count := range scale[len(scale)-len(a):] {
		if count > 1 && a[i] != b[i] {
			return false
		}
	}
	return true
}

// isExponent reports whether a scale holds E8M0 exponents, which some writers label as bytes.
func isExponent(scale *safetensors.Tensor) bool {
	return scale.DType == safetensors.F8E8M0 || scale.DType == safetensors.U8
}

func readScales(scale *safetensors.Tensor) ([]float32, error) {
	if !isExponent(scale) {
		return readFloats(scale)
	}
	values := make([]float32, scale.Elements())
	for i, exponent := range scale.Data() {
		if exponent == quant.E8M0NaN {
			return nil, codec.Refuse(scale, "holds NaN at element %d", i)
		}
		values[i] = quant.E8M0(exponent)
	}
	return values, nil
}

// grid reads the scales, and none of the codes.
func (s fp8Storage) grid(w *codec.Weight) (*quant.ScaleGrid, error) {
	scales, err := readScales(w.Parts[1])
	if err != nil {
		return nil, err
	}
	if len(s.scaleShape) > 0 && s.scaleShape[0] == w.Shape[0] {
		scales = codec.InRowOrder(w, scales)
	}
	grid, err := quant.NewScaleGrid(w.Shape, s.scaleShape, scales, s.block)
	if err != nil {
		return nil, w.Refuse("does not fit its scale: %v", err)
	}
	return grid, nil
}

func (s fp8Storage) load(w *codec.Weight, rounding tensor.DType) (*quant.FP8, error) {
	grid, err := s.grid(w)
	if err != nil {
		return nil, err
	}
	return &quant.FP8{Format: s.format, Codes: w.Codes(), Grid: grid, Dims: w.Shape, Rounding: rounding}, nil
}

func (s fp8Storage) Packed(w *codec.Weight) (tensor.Packed, error) { return s.load(w, w.DType) }

func (s fp8Storage) Decoder(w *codec.Weight) (codec.Decoder, error) {
	codes, err := s.load(w, tensor.F32)
	return fp8Decoder{codes}, err
}

type fp8Decoder struct{ *quant.FP8 }

func (d fp8Decoder) Decode(k quant.Kernels, dst []float32, first int) { d.DecodeWith(k, dst, first) }
