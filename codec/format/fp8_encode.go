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

// NewEncoder implements codec.Streamed. It returns a Surveyor.
func (f FP8) NewEncoder(w *codec.Weight) codec.Encoder {
	scale, dtype, block := f.scale(w)
	grid, err := quant.NewScaleGrid(w.Shape, scale.Shape, make([]float32, scale.Elements()), block)
	if err != nil {
		panic(err) // the scale's shape comes from the weight's
	}
	return &fp8Encoder{
		grid: grid, scales: make([]float32, scale.Elements()), dtype: dtype,
		bandSize: FP8Block * w.Shape[1], bandScales: FP8Block / block[0] * scale.Shape[1],
	}
}

type fp8Encoder struct {
	// grid holds a band's largest magnitudes until it is settled, and its multipliers after.
	grid                 *quant.ScaleGrid
	scales               []float32
	dtype                tensor.DType
	bandSize, bandScales int
}

func (e *fp8Encoder) BandSize() int { return e.bandSize }

func (e *fp8Encoder) Survey(k quant.Kernels, values []float32, first int) {
	k.RaisePeaks(e.grid, values, first)
}

func (e *fp8Encoder) Settle(first int) {
	from, values := first/e.bandSize*e.bandScales, e.grid.Values()
	for i := from; i < min(from+e.bandScales, len(values)); i++ {
		e.scales[i], values[i] = quant.E4M3Scale(values[i], e.dtype)
	}
}

func (*fp8Encoder) Offset(element int) int { return element }

func (e *fp8Encoder) Encode(k quant.Kernels, dst []byte, values []float32, first int) {
	k.EncodeE4M3(dst, values, first, e.grid)
}

func (e *fp8Encoder) Finish() [][]byte { return [][]byte{codec.Narrowed(e.scales, e.dtype)} }
