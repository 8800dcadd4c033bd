package round

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

// Format is how the results are stored. An element is its code's level, less its group's zero, times its group's step.
type Format struct {
	GroupSize int
	// DType is that of the steps.
	DType tensor.DType
	// Symmetric fixes every zero point at the middle code.
	Symmetric bool
	// Levels, unless nil, are a codebook from -1 to 1. Every zero is then 0.
	Levels *tensor.Levels
	// Store, unless nil, returns a whole weight's steps as a loader will see them. Double quantization needs it,
	// since it stores them together. It is used only with Levels, and never with folded scales.
	Store func(steps []float32) []float32
}

// Level is the value of a code, in steps.
func (f Format) Level(code byte) float32 {
	if f.Levels == nil {
		return float32(code)
	}
	return f.Levels[code]
}

// Spacing is the mean distance between two levels.
func (f Format) Spacing() float64 {
	return float64(f.Level(tensor.GridTop)-f.Level(0)) / tensor.GridTop
}

// RoundSteps returns the nearest steps that DType holds.
func (f Format) RoundSteps(steps *tensor.Tensor) *tensor.Tensor {
	least := tiny
	if f.DType == tensor.F16 {
		least = 0x1p-24
	}
	return steps.Maximum(steps.Device().Full(tensor.F32, least)).Cast(f.DType).Cast(tensor.F32)
}

// Stored returns a whole weight's steps as a loader will see them.
func (f Format) Stored(steps []float32) []float32 {
	if f.Store == nil {
		return steps
	}
	return f.Store(steps)
}

// AppendCodes appends the codes of some levels.
func (f Format) AppendCodes(dst []byte, levels []float32) []byte {
	dst = slices.Grow(dst, len(levels))[:len(dst)+len(levels)]
	added := dst[len(dst)-len(levels):]
	if f.Levels == nil {
		for i, level := range levels {
			added[i] = byte(level)
		}
		return dst
	}
	// A codebook's levels lie far enough apart for a cell each.
	const cellsPerUnit = 64
	var codes [256]byte
	cell := func(level float32) byte { return byte((level + 1) * cellsPerUnit) }
	for code, level := range f.Levels {
		codes[cell(level)] = byte(code)
	}
	for i, level := range levels {
		added[i] = codes[cell(level)]
	}
	return dst
}

// Codes is a quantized weight, row by row as the source has it.
type Codes struct {
	// Codes has a byte for each element. Steps and Zeros have an entry for each group.
	Codes []byte
	// Steps have yet to go through Format.Stored.
	Steps []float32
	Zeros []byte
	// Unrounded holds each element just before it was rounded to a level. It is nil unless the Weight asked for it.
	Unrounded []float32
}
