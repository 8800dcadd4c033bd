package codec

import (
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// EncoderVersion changes whenever an encoder would write other bytes for the same input,
// so that work left by one build is never mixed with another's.
const EncoderVersion = 1

// Encoding is a way to store a weight.
type Encoding interface {
	// Format is the Format of the weights that it writes.
	Format() string
	// Tensors lists what it stores for a weight. The first holds the elements.
	Tensors(w *Weight) []safetensors.Info
}

// Streamed is an Encoding that needs nothing but a weight's values.
type Streamed interface {
	Encoding
	// Range is the dtype in which the weight's values must be finite.
	Range(w *Weight) tensor.DType
	NewEncoder(w *Weight) Encoder
}

// Packer is an Encoding of 4-bit codes that were chosen elsewhere.
type Packer interface {
	Encoding
	// Pack returns the bytes of a weight's Tensors. It takes a byte for each code, and a step and a zero point for each group.
	Pack(w *Weight, codes []byte, steps []float32, zeros []byte) [][]byte
}

// EncodingFor returns the encoding that writes a format under a plan's options, or nil if there is none.
func EncodingFor(format string, options job.Encoding) Encoding {
	switch format {
	case FormatNF4:
		return NF4{DoubleQuant: *options.DoubleQuant}
	case FormatFP8:
		return FP8{PerChannel: options.Scales == job.ScalesChannel}
	case FormatGEMM:
		return Int4{Layout: job.LayoutGEMM, GroupSize: options.GroupSize}
	case FormatPackedInt4:
		return Int4{Layout: job.LayoutCompressedTensors, GroupSize: options.GroupSize}
	}
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F16, tensor.F32} {
		if dense := (Dense{dtype}); dense.Format() == format {
			return dense
		}
	}
	return nil
}

// Encoder encodes one weight, in runs that start on a multiple of RunAlignment.
type Encoder interface {
	// Offset is the position in the first tensor's bytes at which a run starts or ends.
	Offset(element int) int
	// Encode writes the bytes of the values from first on, and may overwrite the values.
	// Runs may be encoded in any order, and at once.
	Encode(k quant.Kernels, dst []byte, values []float32, first int)
	// Finish, called after every run, returns the bytes of the other tensors, in order.
	Finish() [][]byte
}

// Surveyor is an Encoder whose scales cover more than a run. It takes a weight in bands, which may be
// cut into runs anywhere: one goroutine surveys all of a band's runs, settles the band, and encodes them.
type Surveyor interface {
	Encoder
	// BandSize is the number of elements in each band but the last.
	BandSize() int
	Survey(k quant.Kernels, values []float32, first int)
	// Settle fixes the scales of the band that starts at first.
	Settle(first int)
}
