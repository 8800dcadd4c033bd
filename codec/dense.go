package codec

import (
	"bytes"
	"math"
	"slices"
	"strings"
	"unsafe"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

var floatDTypes = map[safetensors.DType]tensor.DType{
	safetensors.F64: tensor.F64, safetensors.F32: tensor.F32, safetensors.BF16: tensor.BF16, safetensors.F16: tensor.F16,
}

// FloatDType returns the dtype of a tensor of plain floats, and false for any other tensor.
func FloatDType(stored safetensors.DType) (tensor.DType, bool) {
	dtype, isFloat := floatDTypes[stored]
	return dtype, isFloat
}

// UnquantizedWeight returns the weight that one tensor holds by itself.
func UnquantizedWeight(stored *safetensors.Tensor) *Weight {
	weight := &Weight{
		Name: stored.Name, Shape: stored.Shape, Format: Copy{stored.DType}.Name(), Parts: []*safetensors.Tensor{stored},
	}
	if dtype, isFloat := floatDTypes[stored.DType]; isFloat {
		weight.DType, weight.Storage = dtype, Dense{dtype}
	}
	return weight
}

// Dense is the Format and the Storage of plain floats.
type Dense struct{ DType tensor.DType }

// Name implements Format.
func (d Dense) Name() string { return strings.ToLower(d.DType.String()) }

// Tensors implements Format.
func (d Dense) Tensors(w *Weight) []safetensors.Info {
	return []safetensors.Info{{Name: w.Name, DType: safetensors.DType(d.DType.String()), Shape: w.Shape}}
}

// Range implements Streamed.
func (d Dense) Range(*Weight) tensor.DType { return d.DType }

// NewEncoder implements Streamed.
func (d Dense) NewEncoder(*Weight) Encoder { return denseEncoder(d) }

type denseEncoder Dense

func (e denseEncoder) Offset(element int) int { return element * e.DType.Size() }

func (e denseEncoder) Encode(k quant.Kernels, dst []byte, values []float32, _ int) {
	k.Narrow(dst, values, e.DType)
}

func (denseEncoder) Finish() [][]byte { return nil }

// Traits implements Storage.
func (Dense) Traits() Traits { return Traits{Limits: DenseLimits} }

// SplitRows implements RowSplitter.
func (d Dense) SplitRows(*Weight, int) func(int) Storage { return func(int) Storage { return d } }

// SplitColumns implements ColumnSplitter.
func (d Dense) SplitColumns(*Weight, int) func(int, int) Storage {
	return func(int, int) Storage { return d }
}

// CanReorderRows implements RowReorderer.
func (Dense) CanReorderRows() bool { return true }

// Decoder implements Storage.
func (d Dense) Decoder(w *Weight) (Decoder, error) {
	decoder := denseDecoder{d.DType, w.Codes()}
	if w.MayBeInfinite() {
		return bufferDecoder{decoder}, nil
	}
	return decoder, nil
}

type denseDecoder struct {
	dtype tensor.DType
	data  []byte
}

func (d denseDecoder) Decode(k quant.Kernels, dst []float32, first int) {
	size := d.dtype.Size()
	k.Widen(dst, d.data[first*size:(first+len(dst))*size], d.dtype)
}

// Check requires each value to be the source's, rounded once, bit for bit.
func (d denseDecoder) Check(k quant.Kernels, source, decoded []float32, _ int) (quant.Error, int) {
	difference := k.Compare(source, decoded)
	if math.IsNaN(difference.SumSquares) || math.IsInf(difference.SumSquares, 0) {
		if bad := k.FirstBeyond(decoded, tensor.F32); bad >= 0 {
			return difference, bad
		}
	}
	return difference, k.FirstMisrounded(source, decoded, d.dtype)
}

// bufferDecoder is the Decoder of a weight that MayBeInfinite.
type bufferDecoder struct{ denseDecoder }

// Check also passes an infinity that the source's value rounds to, and leaves it out of the difference.
func (d bufferDecoder) Check(k quant.Kernels, source, decoded []float32, first int) (quant.Error, int) {
	rounded, finite := make([]float32, len(source)), slices.Clone(decoded)
	k.Widen(rounded, Narrowed(source, d.dtype), d.dtype)
	for i, value := range decoded {
		if math.IsInf(float64(value), 0) && value == rounded[i] {
			source[i], finite[i] = 0, 0
		}
	}
	difference, bad := d.denseDecoder.Check(k, source, finite, first)
	if bad < 0 && !(difference.SourceSumSquares <= math.MaxFloat32) {
		difference = quant.Error{Max: difference.Max} // the squares of a dtype's largest values overflow
	}
	return difference, bad
}

// FirstDifferent returns the first index at which two runs differ in any bit, or -1.
func FirstDifferent(a, b []float32) int {
	if bytes.Equal(FloatBytes(a), FloatBytes(b)) {
		return -1
	}
	return quant.Portable.FirstMisrounded(a, b, tensor.F32)
}

// FloatBytes views floats as their bytes, which are little-endian on every platform that requant builds for.
func FloatBytes(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}

// AtMostF32 maps F64, which decoders carry as F32, to that.
func AtMostF32(dtype tensor.DType) tensor.DType {
	if dtype == tensor.F64 {
		return tensor.F32
	}
	return dtype
}

// Narrowed returns the bytes of values in a float dtype.
func Narrowed(values []float32, dtype tensor.DType) []byte {
	data := make([]byte, len(values)*dtype.Size())
	quant.Fast.Narrow(data, values, dtype)
	return data
}
