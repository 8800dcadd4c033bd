package codec

import (
	"math"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// fp8Format describes one of the 8-bit floats.
type fp8Format struct {
	name   string
	format quant.FP8Format
	// halfStep is the largest relative rounding error, and halfSubnormal the largest absolute one near zero.
	halfStep, halfSubnormal float32
}

var fp8Formats = map[safetensors.DType]fp8Format{
	safetensors.F8E4M3: {"fp8-e4m3", quant.E4M3, 0x1p-4, 0x1p-10},
	safetensors.F8E5M2: {"fp8-e5m2", quant.E5M2, 0x1p-3, 0x1p-17},
}

// activationScales end the names of tensors that only an FP8 kernel reads.
var activationScales = []string{
	"input_scale", "activation_scale", "input_scale_ub", "qscale_act", "k_scale", "v_scale",
	"q_scale", "kv_scale", "prob_scale", "output_scale", "prob_output_scale",
}

func isActivationScale(name string) bool {
	last := name[strings.LastIndex(name, ".")+1:]
	return slices.Contains(activationScales, last) || strings.HasSuffix(last, "_activation_scale")
}

// scaleNames lists where producers put a weight's scale. All of them multiply, "_inv" included.
func scaleNames(weight string) []string {
	names := []string{weight + "_scale_inv", weight + "_scale"}
	if module, found := strings.CutSuffix(weight, ".weight"); found {
		names = append(names, module+".scale", module+".qscale_weight")
	}
	return names
}

// fp8Storage is a weight of FP8 codes whose second part is its scale.
type fp8Storage struct {
	fp8Format
	scaleShape, block []int
}

func findFP8(codes *safetensors.Tensor, format fp8Format, parts *claims, settings quantization, dtype tensor.DType) (*Weight, error) {
	var scale *safetensors.Tensor
	for _, name := range scaleNames(codes.Name) {
		found, exists := parts.Tensor(name)
		if !exists {
			continue
		}
		if scale != nil {
			return nil, refuse(codes, "has two scales, %s and %s", scale.Name, name)
		}
		scale = found
	}
	if scale == nil {
		return nil, refuse(codes, "is %s but has no scale: no shard holds %s_scale_inv or %[2]s_scale", codes.DType, codes.Name)
	}
	if _, isFloat := floatDTypes[scale.DType]; !isFloat && !isExponent(scale) {
		return nil, refuse(scale, "is %s, which is no type for a scale", scale.DType)
	}
	storage := fp8Storage{fp8Format: format}
	var err error
	if storage.scaleShape, storage.block, err = fitGrid(codes.Shape, scale.Shape, settings.Blocks); err != nil {
		hint := ""
		if len(settings.Blocks) == 0 {
			hint = "; block scales need quantization_config.weight_block_size in config.json"
		}
		return nil, refuse(codes, "does not fit its scale %s: %v%s", scale.Name, err, hint)
	}
	weight := &Weight{Name: codes.Name, Shape: codes.Shape, DType: dtype, Format: format.name, Parts: []*safetensors.Tensor{codes, scale}, storage: storage}
	return weight, parts.claim(codes, scale)
}

// fitGrid picks the block, of those that the config names, with which a scale covers a
// weight; else no block, as for row and tensor scales. It never infers a block from shapes.
func fitGrid(weight, scale []int, blocks [][]int) (scaleShape, block []int, err error) {
	if len(weight) == 2 && len(scale) == 4 && scale[1] == 1 && scale[3] == 1 {
		scale = []int{scale[0], scale[2]} // ModelOpt pads its grid with axes of length one
	}
	if (safetensors.Info{Shape: scale}).Elements() == 1 && len(blocks) == 0 {
		scale = nil
	}
	for _, block := range blocks {
		if len(scale) < len(block) {
			continue
		}
		if err = quant.CheckScaleGrid(weight, scale, block); err == nil {
			return scale, block, nil
		}
	}
	unblocked := quant.CheckScaleGrid(weight, scale, nil)
	if unblocked == nil || err == nil {
		return scale, nil, unblocked
	}
	return nil, nil, err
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
		switch exponent {
		case 0:
			values[i] = 0x1p-127
		case 0xFF:
			return nil, refuse(scale, "holds NaN at element %d", i)
		default:
			values[i] = math.Float32frombits(uint32(exponent) << 23)
		}
	}
	return values, nil
}

func (s fp8Storage) load(w *Weight, rounding tensor.DType) (*quant.FP8, error) {
	scales, err := readScales(w.Parts[1])
	if err != nil {
		return nil, err
	}
	grid, err := quant.NewScaleGrid(w.Shape, s.scaleShape, scales, s.block)
	if err != nil {
		return nil, w.Refuse("does not fit its scale: %v", err)
	}
	return &quant.FP8{Format: s.format, Codes: w.Parts[0].Data(), Grid: grid, Dims: w.Shape, Rounding: rounding}, nil
}

func (s fp8Storage) packed(w *Weight) (tensor.Packed, error) { return s.load(w, w.DType) }

func (s fp8Storage) decoder(w *Weight) (Decoder, error) {
	codes, err := s.load(w, tensor.F32)
	return fp8Decoder{s.fp8Format, codes}, err
}

type fp8Decoder struct {
	fp8Format
	codes *quant.FP8
}

func (d fp8Decoder) Decode(k quant.Kernels, dst []float32, first int) {
	d.codes.DecodeWith(k, dst, first)
}

// Check allows half a step of the 8-bit float. Producers that divide in BF16 round
// the quotient once before that, and may round the scale down, hence the slack.
func (d fp8Decoder) Check(k quant.Kernels, source, decoded []float32, first int) (quant.Error, int) {
	const slack = 0x1p-7
	difference := k.Compare(source, decoded)
	floors := slices.Repeat([]float32{d.halfSubnormal * (1 + slack)}, len(source))
	d.codes.Grid.Apply(first, floors)
	for i, value := range source {
		if !(abs(decoded[i]-value) <= max(abs(value)*(d.halfStep+slack), abs(floors[i]))) {
			return difference, i
		}
	}
	return difference, -1
}

func abs(x float32) float32 { return math.Float32frombits(math.Float32bits(x) &^ (1 << 31)) }
