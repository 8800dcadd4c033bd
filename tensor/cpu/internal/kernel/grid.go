package kernel

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// Grid is the kernels that round to evenly spaced points, as tensor.Rounding defines them.
// Every element has its own step and zero.
type Grid struct {
	// AddError adds importance times the square of w's rounding error to dst.
	AddError func(dst, w, step, zero []float32, importance float32)
	// RoundShifted replaces dst with w less the point that is nearest to w + dst*scale.
	RoundShifted func(dst, w, step, zero []float32, scale float32)
}

var portableGrid = Grid{addError, roundShifted}

func nearest(x, step, zero float32) float32 {
	return float32(min(max(float32(math.RoundToEven(float64(x/step))), -zero), tensor.GridTop-zero) * step)
}

func addError(dst, w, step, zero []float32, importance float32) {
	for i := range dst {
		miss := w[i] - nearest(w[i], step[i], zero[i])
		dst[i] += float32(float32(miss*miss) * importance)
	}
}

func roundShifted(dst, w, step, zero []float32, scale float32) {
	for i := range dst {
		dst[i] = w[i] - nearest(w[i]+float32(dst[i]*scale), step[i], zero[i])
	}
}
