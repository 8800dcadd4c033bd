package codec

import (
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Storage is how one weight's values are held: by a format in the weight's Parts, or by a view that computes them.
type Storage interface {
	Traits() Traits
	Decoder(w *Weight) (Decoder, error)
}

// Traits are what the steps that read and judge a weight need to know of its format.
type Traits struct {
	// Bits is the size of a code. It is 0 for a weight that is not quantized.
	Bits int
	// GroupSize is the number of a row's integer codes that share a scale. It is 0 if the codes are not integers.
	GroupSize int
	Limits    Limits
	// Unbounded says that the format's tools always calibrate, so that a single element's error has no bound.
	Unbounded bool
	// NoFolds says that the format's tools fold no scales into norms or other layers.
	NoFolds bool
	// SpareBias says that the format's tools may give a bias of zeros to a layer that has none.
	SpareBias bool
	// Method is the quant_method that loaders need, for a format that requant recognizes without a config.
	Method string
}

// Limits bound the error that a format may cause. They are loose enough for the smallest models,
// which lose the most, so it is the read-back that catches a fault in one weight.
type Limits struct {
	// Model holds the gate's defaults for the forward pass.
	Model report.Limits
	// Weight bounds the relative error of a weight that calibration has changed. A correct 4-bit weight is
	// near 0.1, and one with swapped nibbles or transposed is 1 or more.
	Weight float64
}

// DenseLimits are the Limits of weights that are not quantized.
var DenseLimits = Limits{Model: report.Limits{KL: 0.02, LayerError: 0.2}, Weight: 0.1}

// Packing is the Storage of a quantized weight, which the tensor library multiplies without expanding it.
type Packing interface {
	Packed(w *Weight) (tensor.Packed, error)
}

// Scattering is a Storage whose first part is not simply the elements in row-major order.
type Scattering interface {
	// Span gives the bytes of the first part that hold count elements from first on.
	Span(w *Weight, first, count int) (from, to int)
}

// Decoder gives the values of one weight. It is safe for concurrent use.
type Decoder interface {
	// Decode fills dst with the row-major elements from first on, with no rounding
	// beyond what the format itself prescribes.
	Decode(k quant.Kernels, dst []float32, first int)
	// Check compares decoded, a run from Decode, with the values that it was made from.
	// It returns their difference, and the index of the first whose error rounding does not explain,
	// or -1. The run starts on a multiple of RunAlignment. Check may overwrite source.
	Check(k quant.Kernels, source, decoded []float32, first int) (quant.Error, int)
}

// CoarseScales is a Decoder of a format whose scales are themselves quantized.
type CoarseScales interface {
	// ScaleStep is the widest gap between two scales that an element could have been given.
	ScaleStep(element int) float64
}

// RunAlignment is a multiple of every format's block, so that aligned runs hold whole blocks.
const RunAlignment = 4096
