//go:build cuda

package cuda

import (
	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/cublas"
	"github.com/requant-project/requant/tensor"
)

// levelTable is the twin of LevelTable in kernels/rounding.cu.
type levelTable struct {
	levels, bounds tensor.Levels
	isGiven        int
}

func newLevelTable(levels *tensor.Levels) levelTable {
	if levels == nil {
		return levelTable{}
	}
	return levelTable{*levels, levels.Bounds(), 1}
}

// snapArgs is the twin of SnapArgs and PackArgs in kernels/rounding.cu.
type snapArgs struct {
	result, x cu.DevicePtr
	count     int
	table     levelTable
}

// gridArgs is the twin of GridArgs in kernels/rounding.cu.
type gridArgs struct {
	result, w, importance, step, zero cu.DevicePtr
	candidates, groups, size, n       int
	table                             levelTable
}

// panelArgs is the twin of PanelArgs in kernels/rounding.cu.
type panelArgs struct {
	result, source, carried, factor, step, zero cu.DevicePtr
	rows, n                                     int
	table                                       levelTable
}

// groupArgs is the twin of GroupArgs in kernels/rounding.cu.
type groupArgs struct {
	panel      panelArgs
	chosen     cu.DevicePtr
	candidates int
}

func (b *backend) AddGram(sum, x tensor.View) {
	left := reshaped(x, 1, x.Shape[0], x.Shape[1])
	b.multiply(reshaped(sum, 1, sum.Shape[0], sum.Shape[1]), left, transposed(left), cublas.Options{Accumulate: true})
}

func (b *backend) GridErrors(dst, w, importance, step, zero tensor.View, levels *tensor.Levels) {
	launchItems(b, kernel{"rounding", "grid_errors"}, elements(dst.Shape), &gridArgs{
		result: b.start(dst), w: b.start(w), importance: b.start(importance), step: b.start(step), zero: b.start(zero),
		candidates: dst.Shape[0], groups: w.Shape[0], size: w.Shape[1], n: w.Shape[2], table: newLevelTable(levels),
	})
}

func (b *backend) Snap(dst, x tensor.View, levels *tensor.Levels) {
	args := snapArgs{b.start(dst), b.start(x), x.Shape[0], newLevelTable(levels)}
	launchItems(b, kernel{"rounding", "snap"}, x.Shape[0], &args)
}

func (b *backend) PackCodes(dst, x tensor.View, levels *tensor.Levels) {
	args := snapArgs{b.start(dst), b.start(x), x.Shape[0], newLevelTable(levels)}
	for code := range args.table.levels {
		args.table.levels[code] = float32(code)
	}
	launchItems(b, kernel{"rounding", "pack_codes"}, dst.Shape[0], &args)
}

// launchColumns gives each column a warp. Every block reads the whole factor, so there are only as many as fill a GPU.
func launchColumns[Args any](b *backend, name string, columns int, args *Args) {
	launch(b, kernel{"rounding", name}, min(ceilDiv(columns, blockThreads/warpThreads), busyBlocks), blockThreads, args)
}

func (b *backend) RoundPanel(errors, w, carried, factor, step, zero tensor.View, levels *tensor.Levels) {
	launchColumns(b, "round_panel", w.Shape[1], new(b.panel(errors, w, carried, factor, step, zero, levels)))
}

func (b *backend) RoundGroup(errors, chosen, w, carried, factor, step, zero tensor.View, levels *tensor.Levels) {
	args := &groupArgs{b.panel(errors, w, carried, factor, step, zero, levels), b.start(chosen), step.Shape[1]}
	launch(b, kernel{"rounding", "round_group"}, w.Shape[1], args.candidates, args)
}

func (b *backend) panel(errors, w, carried, factor, step, zero tensor.View, levels *tensor.Levels) panelArgs {
	return panelArgs{
		result: b.start(errors), source: b.start(w), carried: b.start(carried), factor: b.start(factor),
		step: b.start(step), zero: b.start(zero), rows: w.Shape[0], n: w.Shape[1], table: newLevelTable(levels),
	}
}

// choleskyArgs is the twin of CholeskyArgs in kernels/rounding.cu.
type choleskyArgs struct {
	result, source, explained, ridge cu.DevicePtr
	rows, n, pitch                   int
	sourceStrides                    [2]int
}

func (b *backend) CholeskyPanel(dst, src, explained, ridge tensor.View) {
	args := &choleskyArgs{
		result: b.start(dst), source: b.start(src), explained: b.start(explained), ridge: b.start(ridge),
		rows: src.Shape[0], n: src.Shape[1], pitch: dst.Strides[0], sourceStrides: [2]int(src.Strides),
	}
	launch(b, kernel{"rounding", "cholesky_block"}, 1, teamFor(args.rows), args)
	if args.n > args.rows {
		launchColumns(b, "cholesky_rest", args.n-args.rows, args)
	}
}
