package codec

import (
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// fp8Block is the side of the square that shares a scale.
const fp8Block = 128

// FP8 stores a matrix as E4M3: with an F32 scale for each block of 128x128, as DeepSeek and Qwen do, or with
// a scale of the weight's dtype for each row, as compressed-tensors does.
type FP8 struct{ PerChannel bool }

// FillsFP8Blocks reports whether whole blocks cover an axis of a length.
func FillsFP8Blocks(length int) bool { return length%fp8Block == 0 }

// Format implements Encoding.
func (FP8) Format() string { return FormatFP8 }

// Range implements Streamed.
func (FP8) Range(w *Weight) tensor.DType { return atMostF32(w.DType) }

// scale describes a weight's scale, and the block that each of its values covers.
func (f FP8) scale(w *Weight) (info safetensors.Info, dtype tensor.DType, block []int) {
	suffix, dtype, block := "_scale_inv", tensor.F32, []int{fp8Block, fp8Block}
	if f.PerChannel {
		suffix, dtype, block = "_scale", f.Range(w), []int{1, w.Shape[1]}
	}
	shape := []int{ceilDiv(w.Shape[0], block[0]), ceilDiv(w.Shape[1], block[1])}
	return safetensors.Info{Name: w.Name + suffix, DType: safetensors.DType(dtype.String()), Shape: shape}, dtype, block
}

// Tensors implements Encoding.
func (f FP8) Tensors(w *Weight) []safetensors.Info {
	scale, _, _ := f.scale(w)
	return []safetensors.Info{{Name: w.Name, DType: safetensors.F8E4M3, Shape: w.Shape}, scale}
}

// Config is the quantization_config of a model in which the given modules stay dense.
// Activations are scaled as they are met, so nothing needs calibrating.
func (f FP8) Config(dense []string) any {
	if f.PerChannel {
		scheme := func(strategy string, dynamic bool) any {
			return map[string]any{"num_bits": 8, "type": "float", "symmetric": true, "strategy": strategy, "dynamic": dynamic}
		}
		return compressedTensorsConfig("float-quantized", dense, map[string]any{"weights": scheme("channel", false), "input_activations": scheme("token", true)})
	}
	// transformers reads the first list, and vLLM the second.
	return map[string]any{
		"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": []int{fp8Block, fp8Block},
		"modules_to_not_convert": dense, "ignored_layers": dense,
	}
}

// NewEncoder implements Streamed. It returns a Surveyor.
func (f FP8) NewEncoder(w *Weight) Encoder {
	scale, dtype, block := f.scale(w)
	grid, err := quant.NewScaleGrid(w.Shape, scale.Shape, make([]float32, scale.Elements()), block)
	if err != nil {
		panic(err) // the scale's shape comes from the weight's
	}
	return &fp8Encoder{
		grid: grid, scales: make([]float32, scale.Elements()), dtype: dtype,
		bandSize: fp8Block * w.Shape[1], bandScales: fp8Block / block[0] * scale.Shape[1],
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

func (e *fp8Encoder) Finish() [][]byte { return [][]byte{narrowed(e.scales, e.dtype)} }
