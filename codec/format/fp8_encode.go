package format

import (
	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// FP8Block is the side of the square that shares a scale.
const FP8Block = 128

// FP8 stores a matrix as E4M3: with an F32 scale for each block of 128x128, as DeepSeek and Qwen do, or with
// a scale of the weight's dtype for each row, as compressed-tensors does.
type FP8 struct{ PerChannel bool }

// FillsFP8Blocks reports whether whole blocks cover an axis of a length.
func FillsFP8Blocks(length int) bool { return length%FP8Block == 0 }

// Name implements codec.Format.
func (FP8) Name() string { return NameFP8 }

// Range implements codec.Streamed.
func (FP8) Range(w *codec.Weight) tensor.DType { return codec.AtMostF32(w.DType) }

// scale describes a weight's scale, and the block that each of its values covers.
func (f FP8) scale(w *codec.Weight) (info safetensors.Info, dtype tensor.DType, block []int) {
	suffix, dtype, block := "_scale_inv", tensor.F32, []int{FP8Block, FP8Block}
	if f.PerChannel {
		suffix, dtype, block = "_scale", f.Range(w), []int{1, w.Shape[1]}
	}
	shape := []int{ceilDiv(w.Shape[0], block[0]), ceilDiv(w.Shape[1], block[1])}
	return safetensors.Info{Name: w.Name + suffix, DType: safetensors.DType(dtype.String()), Shape: shape}, dtype, block
}

// Tensors implements codec.Format.
func (f FP8) Tensors(w *codec.Weight) []safetensors.Info {
	scale, _, _ := f.scale(w)
	return []safetensors.Info{{Name: w.Name, DType: safetensors.F8E4M3, Shape: w.Shape}, scale}
}

// NewEncoder implements codec.Streamed. It returns a codec.Surveyor.
func (f FP8) NewEncoder(w *codec.Weight) codec.Encoder {
	_, dtype, block := f.scale(w)
	return newAbsmaxEncoder(w, block, dtype, absmaxRule{quant.E4M3Scale, quant.Kernels.EncodeE4M3})
}
