//go:build cuda

package cuda

import (
	"fmt"
	"slices"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// fp8Args is the twin of FP8Args in kernels/fp8.cu. Axes are listed innermost first.
type fp8Args struct {
	run           decodeRun
	codes, scales cu.DevicePtr
	format, rank  int
	axes          [tensor.MaxRank]quant.GridAxis
}

func fp8Packing(w *quant.FP8) (packing, error) {
	axes := w.Grid.Axes()
	if len(axes) > tensor.MaxRank || len(w.Codes) != elements(w.Dims) {
		return packing{}, fmt.Errorf("cannot decode %d FP8 codes to shape %v", len(w.Codes), w.Dims)
	}
	args := fp8Args{format: int(w.Format), rank: len(axes)}
	copy(args.axes[:], axes)
	slices.Reverse(args.axes[:args.rank])
	row := args.axes[0]
	return packing{[][]byte{w.Codes, floatBytes(w.Grid.Values())}, func(b *backend, run decodeRun, at []cu.DevicePtr) {
		args.run, args.codes, args.scales = run, at[0], at[1]
		width := min(run.width(row.Length), run.width(row.Block))
		launchItems(b, kernel{"fp8", "decode_fp8"}.wide(width), run.count/width, &args)
	}}, nil
}
