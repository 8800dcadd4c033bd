package quant

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// NF4BlockSize is how many elements share an absmax in the weights that EncodeNF4 writes.
const NF4BlockSize = simd.NibbleBlock

var nf4Codebook = [16]float32{
	-1, -0x1.647362p-1, -0x1.0CD66p-1, -0x1.94654p-2, -0x1.23449Ap-2, -0x1.7A6A7Ep-3, -0x1.74F0E2p-4, 0,
	0x1.45F5FEp-4, 0x1.4995C6p-3, 0x1.F809BAp-3, 0x1.5A0674p-2, 0x1.C3497p-2, 0x1.200F56p-1, 0x1.722766p-1, 1,
}

// NF4Codebook returns the values of the 16 codes, which bitsandbytes stores as quant_map.
func NF4Codebook() []float32 { return slices.Clone(nf4Codebook[:]) }

// NF4 is a weight in bitsandbytes' 4-bit layout. Its row-major elements are cut into blocks,
// which run across row ends. An element is the F32 product of its code's value and its
// block's absmax, rounded once to Rounding. The slices may alias mapped files.
type NF4 struct {
	Dims      []int
	Rounding  tensor.DType
	BlockSize int
	Codes     []byte // two to a byte, the earlier in the high nibble
	Codebook  []float32
	Absmax    []byte  // an F32 for each block or, with Nested, a code
	Nested    *Nested // nil without double quantization
}

var _ tensor.Packed = (*NF4)(nil)

// Shape returns Dims.
func (w *NF4) Shape() []int { return w.Dims }

// DType returns Rounding.
func (w *NF4) DType() tensor.DType { return w.Rounding }

// Validate reports whether the fields agree with each other, as the other methods assume.
// It does not read Codes or Absmax.
func (w *NF4) Validate() error {
	elements, ok := elementCount(w.Dims)
	if !ok {
		return fmt.Errorf("shape %v has a length that is negative or too large", w.Dims)
	}
	if !slices.Contains([]tensor.DType{tensor.F32, tensor.BF16, tensor.F16}, w.Rounding) {
		return fmt.Errorf("dtype %v is not F32, BF16 or F16", w.Rounding)
	}
	if err := checkBlockSize(w.BlockSize); err != nil {
		return err
	}
	if want := ceilDiv(elements, 2); len(w.Codes) != want {
		return fmt.Errorf("shape %v needs %d bytes of codes, not %d", w.Dims, want, len(w.Codes))
	}
	if err := checkTable("codebook", w.Codebook, len(nf4Codebook)); err != nil {
		return err
	}
	blocks := ceilDiv(elements, w.BlockSize)
	want := blocks
	if w.Nested == nil {
		want *= tensor.F32.Size()
	} else if err := w.Nested.validate(blocks); err != nil {
		return fmt.Errorf("nested %w", err)
	}
	if len(w.Absmax) != want {
		return fmt.Errorf("shape %v in blocks of %d needs %d bytes of absmax, not %d",
			w.Dims, w.BlockSize, want, len(w.Absmax))
	}
	return nil
}

func checkBlockSize(size int) error {
	if size < 32 || size > 4096 || bits.OnesCount(uint(size)) != 1 {
		return fmt.Errorf("block size %d is not a power of two from 32 to 4096", size)
	}
	return nil
}

func checkTable(name string, table []float32, length int) error {
	if len(table) != length {
		return fmt.Errorf("%s has %d values, not %d", name, len(table), length)
	}
	if Fast.FirstBeyond(table, tensor.F32) >= 0 {
		return errors.New(name + " holds NaN or infinity")
	}
	return nil
}

// Decode fills dst with the row-major elements from first on.
func (w *NF4) Decode(dst []float32, first int) { w.DecodeWith(Fast, dst, first) }

// DecodeWith is Decode on the given kernels.
func (w *NF4) DecodeWith(k Kernels, dst []float32, first int) {
	mustHoldRun(w.elements(), first, len(dst))
	codebook, rounding := (*[16]float32)(w.Codebook), precisions[w.Rounding].rounding
	var buffer [batchBlocks]float32
	for len(dst) > 0 {
		block, into := first/w.BlockSize, first%w.BlockSize
		blocks := 1
		if into == 0 {
			blocks = ceilDiv(len(dst), w.BlockSize)
		}
		absmax := w.absmaxBatch(k, &buffer, block, blocks)
		count := min(len(absmax)*w.BlockSize-into, len(dst))
		if first%2 == 0 {
			k.level.DecodeNibbles(dst[:count], w.Codes[first/2:], codebook, absmax, w.BlockSize, rounding)
		} else {
			var pair [2]float32
			k.level.DecodeNibbles(pair[:], w.Codes[first/2:], codebook, absmax, w.BlockSize, rounding)
			dst[0], count = pair[1], 1
		}
		dst, first = dst[count:], first+count
	}
}

func (w *NF4) elements() int {
	count, _ := elementCount(w.Dims)
	return count
}

// batchBlocks is how many blocks a kernel is given at once, so that their absmax fit on the stack.
const batchBlocks = 256

// absmaxBatch decodes the absmax of up to count blocks, from first on. It stops
// early at the end of the buffer and at the end of a nested block.
func (w *NF4) absmaxBatch(k Kernels, buffer *[batchBlocks]float32, first, count int) []float32 {
	absmax := buffer[:min(count, len(buffer))]
	nested := w.Nested
	if nested == nil {
		k.Widen(absmax, w.Absmax[first*tensor.F32.Size():], tensor.F32)
		return absmax
	}
	absmax = absmax[:min(len(absmax), nested.BlockSize-first%nested.BlockSize)]
	scale := nested.Absmax[first/nested.BlockSize]
	k.level.DecodeBytes(absmax, w.Absmax[first:], (*[256]float32)(nested.Codebook), scale, nested.Offset)
	return absmax
}
