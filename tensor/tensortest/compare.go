package tensortest

import (
	"fmt"
	"math"

	"github.com/requant-project/requant/tensor"
)

// Compare reports the first element that is off by more than tolerance times the sum of
// its expected magnitude and the root mean square of all expected values. NaN on either
// side is always a mismatch, and an infinity matches only itself.
func Compare(got, want []float64, tolerance float64) error {
	if len(got) != len(want) || len(want) == 0 {
		return fmt.Errorf("got %d elements, want %d and at least one", len(got), len(want))
	}
	var squares float64
	for _, value := range want {
		if finite(value) {
			squares += value * value
		}
	}
	typical := math.Sqrt(squares / float64(len(want)))
	for i, value := range want {
		near := finite(value) && math.Abs(got[i]-value) <= tolerance*(math.Abs(value)+typical)
		if !near && got[i] != value {
			return fmt.Errorf("element %d of %d is %g, want %g within %g", i, len(want), got[i], value, tolerance)
		}
	}
	return nil
}

func finite(value float64) bool { return math.Abs(value) <= math.MaxFloat64 }

// tolerance allows for arithmetic in F32 (F64) and one rounding to dtype. TF32 products exceed that of F32.
func tolerance(dtype tensor.DType) float64 {
	switch dtype {
	case tensor.F64:
		return 1e-12
	case tensor.F32:
		return 1e-5
	case tensor.BF16:
		return 0x1p-8
	case tensor.F16:
		return 0x1p-11
	}
	return 0
}

// fastTolerance allows for operands that were rounded to BF16.
const fastTolerance = 0x1p-5

func statisticType(dtype tensor.DType) tensor.DType {
	if dtype == tensor.F64 {
		return tensor.F64
	}
	return tensor.F32
}
