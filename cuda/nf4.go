//go:build cuda

package cuda

import (
	"math/bits"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/quant"
)

// nf4Args is the twin of NF4Args in kernels/nf4.cu.
type nf4Args struct {
	run                                    decodeRun
	codes, absmax                          cu.DevicePtr
	codebook, nestedCodebook, nestedAbsmax cu.DevicePtr
	blockShift, nestedBlockSize            int
	nestedOffset                           float64
}

func nf4Packing(w *quant.NF4) (packing, error) {
	if err := w.Validate(); err != nil {
		return packing{}, err
	}
	parts := [][]byte{w.Codes, w.Absmax, floatBytes(w.Codebook)}
	if w.Nested != nil {
		parts = append(parts, floatBytes(w.Nested.Codebook), floatBytes(w.Nested.Absmax))
	}
	return packing{parts, func(b *backend, run decodeRun, at []cu.DevicePtr) {
		args := nf4Args{
			run: run, codes: at[0], absmax: at[1], codebook: at[2], blockShift: bits.TrailingZeros(uint(w.BlockSize)),
		}
		if w.Nested != nil {
			args.nestedCodebook, args.nestedAbsmax = at[3], at[4]
			args.nestedBlockSize, args.nestedOffset = w.Nested.BlockSize, float64(w.Nested.Offset)
		}
		width := run.width(w.BlockSize)
		launchItems(b, kernel{"nf4", "decode_nf4"}.wide(width), run.count/width, &args)
	}}, nil
}
