package quant

import (
	"sync"

	"github.com/requant-project/requant/internal/simd"
)

// absmaxFloor keeps the reciprocal of a tiny or zero absmax finite.
const absmaxFloor = 1e-38

var nf4Search = sync.OnceValue(func() *simd.Search { return simd.NewSearch(nf4Codebook[:]) })

// EncodeNF4 quantizes a run that starts on a block of NF4BlockSize, writing a code for each value
// and an absmax for each block. Only a tensor's last run may end inside a block.
// Both equal what bitsandbytes 0.50 computes on a CPU.
func (k Kernels) EncodeNF4(codes []byte, absmax []float32, values []float32) {
	k.level.BlockPeaks(absmax, values, NF4BlockSize)
	blocks := len(values) / NF4BlockSize
	k.level.EncodeNibbles(codes, values, absmax[:blocks], absmaxFloor, nf4Search())
	if rest := values[blocks*NF4BlockSize:]; len(rest) > 0 {
		absmax[blocks] = max(absmax[blocks], absmaxFloor)
		encodeShortBlock(codes[blocks*NF4BlockSize/2:], rest, absmax[blocks])
	}
}

// encodeShortBlock follows bitsandbytes, which divides here and multiplies by a
// reciprocal elsewhere, and pads an odd count with the code of zero.
func encodeShortBlock(codes []byte, values []float32, absmax float32) {
	for i := 0; i < len(values); i += 2 {
		var second float32
		if i+1 < len(values) {
			second = values[i+1] / absmax
		}
		codes[i/2] = nf4Search().Code(values[i]/absmax)<<4 | nf4Search().Code(second)
	}
}
