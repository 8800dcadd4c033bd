package quant

import (
	"math"
	"slices"
	"sync"

	"github.com/requant-project/requant/internal/simd"
)

// NestedBlockSize is how many absmax share a nested absmax in the output of DoubleQuantize.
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

// DoubleQuantize stores each absmax of one tensor in a byte: the code nearest to its distance
// from the mean, as a share of the largest such distance in its nested block.
// The result is the same on every machine.
func DoubleQuantize(absmax []float32) (codes []byte, nested *Nested) {
	codes = make([]byte, len(absmax))
	nested = &Nested{
		BlockSize: NestedBlockSize,
		Absmax:    make([]float32, ceilDiv(len(absmax), NestedBlockSize)),
		Codebook:  NestedCodebook(),
		Offset:    mean(absmax),
	}
	search, offset := nestedSearch(), nested.Offset
	var buffer [NestedBlockSize]float32
	for block := range nested.Absmax {
		first := block * NestedBlockSize
		residuals := buffer[:min(NestedBlockSize, len(absmax)-first)]
		for i, value := range absmax[first:][:len(residuals)] {
			residuals[i] = value - offset
		}
		Fast.level.BlockPeaks(nested.Absmax[block:], residuals, NestedBlockSize)
		reciprocal, blockCodes := 1/max(nested.Absmax[block], absmaxFloor), codes[first:][:len(residuals)]
		for i, residual := range residuals {
			blockCodes[i] = search.Code(residual * reciprocal)
		}
	}
	return codes, nested
}

func mean(values []float32) float32 {
	var sum float64
	for _, value := range values {
		sum += float64(value)
	}
	return float32(sum / float64(max(len(values), 1)))
}

// DoubleQuantized returns each absmax of one tensor as it decodes after DoubleQuantize.
func DoubleQuantized(absmax []float32) []float32 {
	codes, nested := DoubleQuantize(absmax)
	decoded := make([]float32, len(absmax))
	for block, code := range codes {
		decoded[block] = float32(nested.Codebook[code]*nested.Absmax[block/NestedBlockSize]) + nested.Offset
	}
	return decoded
}
