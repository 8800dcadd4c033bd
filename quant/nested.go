package quant

import (
	"math"
	"slices"
	"sync"

	"github.com/requant-project/requant/internal/simd"
)

// NestedBlockSize is how many absmax share a nested absmax in the result of NewNested.
const NestedBlockSize = 256

// Nested is the second level of a double-quantized weight. The absmax of block b is
// Codebook[code]*Absmax[b/BlockSize] + Offset, where both steps round to F32.
type Nested struct {
	BlockSize        int
	Absmax, Codebook []float32
	Offset           float32
}

func (n *Nested) validate(blocks int) error {
	if err := checkBlockSize(n.BlockSize); err != nil {
		return err
	}
	if err := checkTable("codebook", n.Codebook, len(nestedCodebook)); err != nil {
		return err
	}
	if err := checkTable("absmax", n.Absmax, ceilDiv(blocks, n.BlockSize)); err != nil {
		return err
	}
	return checkTable("offset", []float32{n.Offset}, 1)
}

// NestedCodebook returns the values of the 256 absmax codes, which bitsandbytes stores as nested_quant_map.
func NestedCodebook() []float32 { return slices.Clone(nestedCodebook[:]) }

// nestedCodebook holds 0, 1 and, for each decade from ±[0.1, 1] down, the centres of 64, 32, ... 1
// equal cells. The roundings are those of torch.linspace, which works inward from both ends.
var nestedCodebook = func() [256]float32 {
	const low = float64(float32(0.1))
	entries := []float32{0, 1}
	for decade := range 7 {
		cells := 1 << decade
		step := float64(float32((1 - low) / float64(cells)))
		edge := func(j int) float32 {
			if j < (cells+1)/2 {
				return float32(low + step*float64(j))
			}
			return float32(1 - step*float64(cells-j))
		}
		for j := range cells {
			entry := (edge(j) + edge(j+1)) / 2 * float32(math.Pow10(decade-6))
			entries = append(entries, entry, -entry)
		}
	}
	slices.Sort(entries)
	return [256]float32(entries)
}()

var nestedSearch = sync.OnceValue(func() *simd.Search { return simd.NewSearch(nestedCodebook[:]) })

// NewNested returns the second level for the absmax of one tensor: their mean, and the largest distance from it
// in each nested block. The result is the same on every machine.
func NewNested(absmax []float32) *Nested {
	nested := &Nested{
		BlockSize: NestedBlockSize,
		Absmax:    make([]float32, ceilDiv(len(absmax), NestedBlockSize)),
		Codebook:  NestedCodebook(),
		Offset:    mean(absmax),
	}
	var buffer [NestedBlockSize]float32
	for block := range nested.Absmax {
		first := block * NestedBlockSize
		residuals := buffer[:min(NestedBlockSize, len(absmax)-first)]
		for i, value := range absmax[first:][:len(residuals)] {
			residuals[i] = value - nested.Offset
		}
		Fast.level.BlockPeaks(nested.Absmax[block:], residuals, NestedBlockSize)
	}
	return nested
}

func (n *Nested) reciprocal(nestedBlock int) float32 {
	return 1 / max(n.Absmax[nestedBlock], absmaxFloor)
}

// Encode stores each absmax of a tensor in a byte: the code nearest to its distance from the offset, as a share of
// its nested block's scale. n must come from NewNested.
func (n *Nested) Encode(absmax []float32) []byte {
	codes, search := make([]byte, len(absmax)), nestedSearch()
	for block := range n.Absmax {
		first, reciprocal := block*NestedBlockSize, n.reciprocal(block)
		for i := first; i < min(first+NestedBlockSize, len(absmax)); i++ {
			codes[i] = search.Code((absmax[i] - n.Offset) * reciprocal)
		}
	}
	return codes
}

// Round replaces values for the absmax of one block with what they would decode to after Encode.
func (n *Nested) Round(block int, absmax []float32) {
	search, scale, reciprocal := nestedSearch(), n.Absmax[block/NestedBlockSize], n.reciprocal(block/NestedBlockSize)
	for i, value := range absmax {
		absmax[i] = float32(nestedCodebook[search.Code((value-n.Offset)*reciprocal)]*scale) + n.Offset
	}
}

func mean(values []float32) float32 {
	var sum float64
	for _, value := range values {
		sum += float64(value)
	}
	return float32(sum / float64(max(len(values), 1)))
}

// DoubleQuantize stores each absmax of one tensor in a byte.
func DoubleQuantize(absmax []float32) (codes []byte, nested *Nested) {
	nested = NewNested(absmax)
	return nested.Encode(absmax), nested
}
