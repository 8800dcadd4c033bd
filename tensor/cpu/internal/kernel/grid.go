package kernel

import (
	"math"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// Grid rounds to the points that tensor.Rounding defines. Every element has its own step and zero.
type Grid struct {
	gridKernels
	// table holds the levels, and then the bound below each.
	table [32]float32
}

type gridKernels struct {
	addError, roundShifted func(dst, w, step, zero []float32, factor float32, table *[32]float32)
	snap                   func(dst, x []float32, table *[32]float32)
	tryGrids               func(errors, losses, weights, feedback, grids []float32, table *[32]float32)
	// Width is how many grids TryGrids takes.
	Width int
}

// NewGrid takes the fastest kernels that a SIMD level allows. All give the same bits, except in TryGrids.
func NewGrid(level simd.Level, levels *tensor.Levels) *Grid {
	even, table := gridKernelsFor(level)
	if levels == nil {
		return &Grid{gridKernels: even}
	}
	g, bounds := &Grid{gridKernels: table}, levels.Bounds()
	copy(g.table[copy(g.table[:], levels[:]):], bounds[:])
	return g
}

// UseCodesAsLevels makes Snap write the nearest level's code. The bounds between the levels stay.
func (g *Grid) UseCodesAsLevels() {
	for code := range tensor.GridTop + 1 {
		g.table[code] = float32(code)
	}
}

// AddError adds importance times the square of w's rounding error to dst.
func (g *Grid) AddError(dst, w, step, zero []float32, importance float32) {
	g.addError(dst, w, step, zero, importance, &g.table)
}

// RoundShifted replaces dst with w less the point that is nearest to w + dst*scale.
func (g *Grid) RoundShifted(dst, w, step, zero []float32, scale float32) {
	g.roundShifted(dst, w, step, zero, scale, &g.table)
}

// Snap writes the level that is nearest to each of x.
func (g *Grid) Snap(dst, x []float32) { g.snap(dst, x, &g.table) }

// spacing takes x, in steps, to its nearest level less zero.
type spacing func(x, zero float32, table *[32]float32) float32

func evenSpacing(x, zero float32, _ *[32]float32) float32 {
	return min(max(float32(math.RoundToEven(float64(x))), -zero), tensor.GridTop-zero)
}

func tableSpacing(x, zero float32, table *[32]float32) float32 {
	code, bounds := 0, table[tensor.GridTop+1:]
	for bit := 8; bit > 0; bit /= 2 {
		if bounds[code+bit] < x+zero {
			code += bit
		}
	}
	return table[code] - zero
}

func portableGridKernels() (even, table gridKernels) {
	return spacing(evenSpacing).kernels(), spacing(tableSpacing).kernels()
}

func (level spacing) kernels() gridKernels {
	nearest := func(x, step, zero float32, table *[32]float32) float32 {
		return float32(level(x/step, zero, table) * step)
	}
	return gridKernels{
		tryGrids: level.tryGrids, Width: tensor.CandidateMultiple,
		addError: func(dst, w, step, zero []float32, importance float32, table *[32]float32) {
			for i := range dst {
				residual := w[i] - nearest(w[i], step[i], zero[i], table)
				dst[i] += float32(float32(residual*residual) * importance)
			}
		},
		roundShifted: func(dst, w, step, zero []float32, scale float32, table *[32]float32) {
			for i := range dst {
				dst[i] = w[i] - nearest(w[i]+float32(dst[i]*scale), step[i], zero[i], table)
			}
		},
		snap: func(dst, x []float32, table *[32]float32) {
			for i := range dst {
				dst[i] = level(x[i], 0, table)
			}
		},
	}
}
