//go:build cuda

package cuda

import (
	"unsafe"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/quant"
)

// int4Args is the twin of Int4Args in kernels/int4.cu.
type int4Args struct {
	run                                  decodeRun
	codes, zeros, scales, columnGroups   cu.DevicePtr
	columns, rowBytes, groupSize, groups int
}

func int4Packing(w *quant.Int4) (packing, error) {
	if err := w.Validate(); err != nil {
		return packing{}, err
	}
	columns, parts := w.Dims[1], [][]byte{w.Codes, w.Zeros, floatBytes(w.Scales)}
	if w.Groups != nil {
		parts = append(parts, unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(w.Groups))), 4*len(w.Groups)))
	}
	return packing{parts, func(b *backend, run decodeRun, at []cu.DevicePtr) {
		args := int4Args{
			run: run, codes: at[0], zeros: at[1], scales: at[2],
			columns: columns, rowBytes: quant.Int4RowBytes(columns), groupSize: w.GroupSize, groups: w.GroupsPerRow(),
		}
		width := run.width(columns | w.GroupSize)
		if w.Groups != nil {
			args.columnGroups, width = at[3], 1
		}
		launchItems(b, kernel{"int4", "decode_int4"}.wide(width), run.count/width, &args)
	}}, nil
}
