package round

import (
	"math"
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
	// Store is set if a weight's steps are themselves quantized, against scales that many of them share. It fixes
	// those scales from a draft of all the steps. It is used only with Levels, and never with folded scales.
	Store func(draft []float32) StepRounder
}

// StepRounder replaces some steps with the nearest ones that one group of a weight can store.
type StepRounder func(group int, steps []float32)

// each rounds one step for each group, from the first on.
func (round StepRounder) each(first int, steps []float32) []float32 {
	stored := slices.Clone(steps)
	for i := range stored {
		round(first+i, stored[i:i+1])
	}
	return stored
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
	return steps.Clamp(least, math.Inf(1)).Cast(f.DType).Cast(tensor.F32)
}

// Stored returns a whole weight's steps as a loader will see them.
func (f Format) Stored(codes Codes) []float32 {
	if f.Store == nil {
		return codes.Steps
	}
	return f.Store(codes.DraftSteps()).each(0, codes.Steps)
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
	// Draft is what Format.Store was given, if that was not Steps.
	Draft []float32
}

// DraftSteps returns the steps that fix the scales of Format.Store.
func (c Codes) DraftSteps() []float32 {
	if c.Draft == nil {
		return c.Steps
	}
	return c.Draft
}
