package format

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// NameInt8 is the Format of symmetric 8-bit integers in compressed-tensors' pack-quantized layout.
const NameInt8 = "int8-packed"

// int8PerWord is the number of codes in an I32. The low byte is first, so a row's bytes are its codes in order.
const int8PerWord = 4

// Int8 stores a matrix as 8-bit integers, with a scale of the weight's dtype for each row.
type Int8 struct{}

// Name implements codec.Format.
func (Int8) Name() string { return NameInt8 }

// Fits reports whether a matrix's rows fill whole words. The other methods assume that they do.
func (Int8) Fits(shape []int) bool { return shape[1]%int8PerWord == 0 }

// Range implements codec.Streamed.
func (Int8) Range(w *codec.Weight) tensor.DType { return codec.AtMostF32(w.DType) }

// Tensors implements codec.Format.
func (f Int8) Tensors(w *codec.Weight) []safetensors.Info {
	module, rows := strings.TrimSuffix(w.Name, codec.WeightSuffix), w.Shape[0]
	return []safetensors.Info{
		{Name: module + packedCodes, DType: safetensors.I32, Shape: []int{rows, w.Shape[1] / int8PerWord}},
		{Name: module + packedScales, DType: safetensors.DType(f.Range(w).String()), Shape: []int{rows, 1}},
		{Name: module + packedShape, DType: safetensors.I64, Shape: []int{2}},
	}
}

// NewEncoder implements codec.Streamed. It returns a codec.Surveyor.
func (f Int8) NewEncoder(w *codec.Weight) codec.Encoder {
	scale := func(absmax float32, dtype tensor.DType) (scale, divisor float32) {
		scale = quant.Int8Scale(absmax, dtype)
		return scale, scale
	}
	rule := absmaxRule{scale, quant.Kernels.EncodeInt8}
	return int8Encoder{newAbsmaxEncoder(w, []int{1, w.Shape[1]}, f.Range(w), rule), shapeRecord(w)}
}

type int8Encoder struct {
	*absmaxEncoder
	shape []byte
}

func (e int8Encoder) Finish() [][]byte { return append(e.absmaxEncoder.Finish(), e.shape) }

// readInt8Scheme accepts symmetric codes with a scale for each row, or for each group of consecutive columns.
func readInt8Scheme(config quantizationConfig, weights *compressedWeights, settings *quantization) bool {
	isPacked := config.Format == "pack-quantized" || config.Format == "mixed-precision"
	if weights.Type != "int" || weights.Bits != 8 || !isPacked || !weights.isSymmetric() || weights.hasActOrder() {
		return false
	}
	var sizes groupSizes
	for _, group := range config.Groups {
		if group.Weights != nil && group.Weights.Bits == 8 {
			sizes = append(sizes, group.Weights.GroupSize)
		}
	}
	slices.Sort(sizes)
	find := func(codes *safetensors.Tensor, parts *claims, _ quantization) (*codec.Weight, error) {
		return findInt8(codes, parts, sizes)
	}
	settings.finders = append(settings.finders, find)
	return true
}

// findInt8 tells its codes from 4-bit ones, which have the same names, by the matrix's shape.
func findInt8(codes *safetensors.Tensor, parts *claims, sizes groupSizes) (*codec.Weight, error) {
	module, isPacked := strings.CutSuffix(codes.Name, packedCodes)
	if !isPacked || codes.DType != safetensors.I32 || len(codes.Shape) != 2 || codes.Elements() == 0 {
		return nil, nil
	}
	shape := []int{codes.Shape[0], codes.Shape[1] * int8PerWord}
	if record, found := parts.Tensor(module + packedShape); found && !slices.Equal(readIntegers(record, 2), shape) {
		return nil, nil
	}
	c := &companions{claims: parts, module: module, parts: []*safetensors.Tensor{codes}}
	scales := c.required(packedScales)
	c.required(packedShape)
	if c.err != nil {
		return nil, c.err
	}
	size := sizes.pick(c, scales, 1, shape[1])
	c.expect(scales, scales.DType, shape[0], ceilDiv(shape[1], size))
	return c.weight(NameInt8, int8Storage{size}, scales, shape...)
}

// int8Storage is a weight of 8-bit integers whose second part is its scales.
type int8Storage struct{ groupSize int }

func (s int8Storage) Traits() codec.Traits {
	return codec.Traits{Bits: 8, GroupSize: s.groupSize, Limits: eightBitLimits}
}

func (s int8Storage) load(w *codec.Weight, rounding tensor.DType) (*quant.Int8, error) {
	scales, err := readFloats(w.Parts[1])
	if err != nil {
		return nil, err
	}
	grid, err := quant.NewScaleGrid(w.Shape, w.Parts[1].Shape, scales, []int{1, s.groupSize})
	return &quant.Int8{Codes: w.Codes(), Grid: grid, Dims: w.Shape, Rounding: rounding}, err
}

func (s int8Storage) Packed(w *codec.Weight) (tensor.Packed, error) { return s.load(w, w.DType) }

func (s int8Storage) Decoder(w *codec.Weight) (codec.Decoder, error) {
	codes, err := s.load(w, tensor.F32)
	return int8Decoder{codes}, err
}

type int8Decoder struct{ *quant.Int8 }

func (d int8Decoder) Decode(k quant.Kernels, dst []float32, first int) { d.DecodeWith(k, dst, first) }
