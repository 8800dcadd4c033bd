package codec

import (
	"strings"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// EncoderVersion changes whenever an encoder would write other bytes for the same input,
// so that work left by one build is never mixed with another's.
const EncoderVersion = 1

// Format is a way to store a weight. It is written as a Copy, or as a Streamed, Calibrated or Repacking format.
type Format interface {
	// Name is the Format of the weights that it writes.
	Name() string
	// Tensors lists what it stores for a weight. The first holds the elements.
	Tensors(w *Weight) []safetensors.Info
}

// Streamed is a Format that needs nothing but a weight's values.
type Streamed interface {
	Format
	// Range is the dtype in which the weight's values must be finite.
	Range(w *Weight) tensor.DType
	NewEncoder(w *Weight) Encoder
}

// Calibrated is a Format whose codes calibration can choose.
type Calibrated interface {
	Format
	Grid(w *Weight) Grid
	// Pack returns the bytes of a weight's Tensors, in order.
	Pack(w *Weight, codes round.Codes) [][]byte
}

// Grid describes the values to which a Calibrated format can round a weight.
type Grid struct {
	round.Format
	// Range is the dtype in which the values must be finite, and Decoded the one to which the decoder rounds them.
	Range, Decoded tensor.DType
	// RangeAdvice is set if loaders compute in Range whatever the model's dtype. It ends a message that a value
	// is "too large for" the format.
	RangeAdvice string
}

// Repacking is a Format that can take over another's codes unchanged.
type Repacking interface {
	Format
	NewRepacker(w *Weight) (Repacker, error)
}

// Repacker moves one weight's codes into another layout. It is safe for concurrent use.
type Repacker interface {
	// StripSize is the number of codes in a strip: whole rows of the layout's first tensor.
	StripSize() int
	// Strip returns the strip that starts at code first, and its offset in the first tensor. It may use buffer.
	Strip(buffer []byte, first int) (offset int, data []byte)
	// Tables returns the bytes of the other tensors, in order.
	Tables() [][]byte
}

// Copy keeps the bytes of an unquantized tensor that is not cast, such as an integer buffer.
type Copy struct{ DType safetensors.DType }

// Name implements Format.
func (c Copy) Name() string { return strings.ToLower(string(c.DType)) }

// Tensors implements Format.
func (c Copy) Tensors(w *Weight) []safetensors.Info {
	return []safetensors.Info{{Name: w.Name, DType: c.DType, Shape: w.Shape}}
}

// Unquantized returns the Dense or Copy format that has a name.
func Unquantized(name string) (Format, bool) {
	stored := safetensors.DType(strings.ToUpper(name))
	if dtype, isFloat := FloatDType(stored); isFloat && dtype != tensor.F64 {
		return Dense{dtype}, true
	}
	return Copy{stored}, stored.Bits() > 0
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

// Surveyor is an Encoder that must see a whole band of rows before it can choose their scales. One goroutine
// passes all of a band's runs to Survey, calls Settle, and then encodes the runs.
type Surveyor interface {
	Encoder
	// BandSize is the number of elements in each band but the last.
	BandSize() int
	Survey(k quant.Kernels, values []float32, first int)
	// Settle fixes the scales of the band that starts at first.
	Settle(first int)
}
