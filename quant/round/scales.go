package round

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// MaxScale bounds a channel's scale from above, and its reciprocal bounds it from below.
const MaxScale = 16

// searchScales returns the scales [inputs, 1] under which the sampled weights round best, or nil if
// that is with none. Each weight counts by its error as a share of what it would be unscaled.
func (s *search) searchScales(samples []*tensor.Tensor) (best *tensor.Tensor) {
	shares := make([]float64, len(samples))
	var least float64
	for i, cost := range s.costs(samples, nil) {
		if cost > 0 {
			shares[i] = 1 / cost
		}
		least += shares[i] * cost
	}
	if least == 0 {
		return nil
	}
	var candidates []*tensor.Tensor
	s.scoped(func() {
		for _, candidate := range s.candidates(samples, shares) {
			candidates = append(candidates, candidate.Keep())
		}
	})
	tried := tensor.Map(s.dev, len(candidates), slabBytes(s.width, rankedOutputs), func(i int) []float64 {
		return s.costs(samples, candidates[i])
	})
	for i, costs := range tried {
		var total float64
		for j, cost := range costs {
			total += shares[j] * cost
		}
		if total < least {
			best, least = candidates[i], total
		}
	}
	return best
}

// costs are the output errors of samples that are rounded under some scales. Without feedback that is
// tr(Δ H Δᵀ). With it, the errors of different channels are independent, and each costs its pivot.
func (s *search) costs(samples []*tensor.Tensor, scales *tensor.Tensor) []float64 {
	return each(s.ctx, s.dev, len(samples), slabBytes(s.width, rankedOutputs), func(i int) float64 {
		sample := samples[i]
		grid := newGrid(s.Format, folding{scales: scales}, sample, nil)
		if s.stages.Feedback {
			step, zero := grid.step.Unsqueeze(0), grid.zero.Unsqueeze(0)
			return grid.errorsOf(grid.grouped(sample), s.pivots, step, zero).Sum().Item()
		}
		errors := grid.nearestErrors(sample)
		return s.hessian.MatMul(errors).Mul(errors).Sum().Item()
	})
}

// candidates lists AWQ's blends of the activations' and the weights' magnitudes, and then the balanced scales.
func (s *search) candidates(samples []*tensor.Tensor, shares []float64) []*tensor.Tensor {
	var weighted []*tensor.Tensor
	for i, sample := range samples {
		weighted = append(weighted, sample.MulScalar(math.Sqrt(shares[i])))
	}
	sizes := chain(tensor.Cat(1, weighted...), (*tensor.Tensor).Abs).Reshape(s.width/s.GroupSize, s.GroupSize, -1)
	peaks := sizes.Max(1).Reshape(sizes.Dim(0), 1, -1).Clamp(tiny, math.MaxFloat32)
	const least = 1e-3 // its eighth power is still a normal F32
	sizes = sizes.Div(peaks).Clamp(least, 1)

	byInput, byWeight := s.magnitudes.Log(), sizes.Mean(2).Reshape(-1).Log()
	const blends, ratioStep = 7, 0.125
	blended := tensor.Map(s.dev, blends, 0, func(i int) *tensor.Tensor {
		ratio := ratioStep * float64(i)
		return s.fromLogs(byInput.MulScalar(ratio).Sub(byWeight.MulScalar(1 - ratio))).Keep()
	})
	balanced, strengths := s.balance(sizes, peaks).Log(), []float64{0.5, 0.75, 1}
	return append(blended, tensor.Map(s.dev, len(strengths), 0, func(i int) *tensor.Tensor {
		return s.fromLogs(balanced.MulScalar(strengths[i])).Keep()
	})...)
}

// fromLogs centres each group's scales on 1, since a factor common to a group changes no code.
func (s *search) fromLogs(logs *tensor.Tensor) *tensor.Tensor {
	logs = logs.Reshape(-1, s.GroupSize)
	return logs.Sub(logs.Mean(1).Reshape(-1, 1)).Exp().Clamp(1.0/MaxScale, MaxScale).Reshape(-1, 1)
}

// balance solves for the scales instead of blending. A group's error is about the sum of its squared
// ranges times the sum of importance/scale². With the 8-norm standing in for a range, that is least
// when each channel has the same share of both sums. sizes [groups, GroupSize, outputs] are the
// weights' magnitudes as shares of peaks [groups, 1, outputs].
func (s *search) balance(sizes, peaks *tensor.Tensor) *tensor.Tensor {
	const norm, rounds = 8, 6
	square := func(t *tensor.Tensor) *tensor.Tensor { return t.Mul(t) }
	power := func(t *tensor.Tensor) *tensor.Tensor { return chain(square(t), square, square) }
	shareOfGroup := func(t *tensor.Tensor) *tensor.Tensor {
		t = t.Reshape(-1, s.GroupSize)
		return t.Div(t.Sum(1).Reshape(-1, 1)).Clamp(tiny, 1)
	}
	powers := power(sizes)
	peaks = square(peaks.Div(peaks.Max(2).Reshape(-1, 1, 1)))
	importance := s.importance(s.stages.Feedback).Unsqueeze(1)
	scales := s.dev.Full(tensor.F32, 1, s.width, 1)
	for range rounds {
		raised := power(scales).Reshape(-1, 1, s.GroupSize)
		slopes := raised.MatMul(powers).Log().MulScalar(2.0/norm - 1).Exp().Mul(peaks)
		ofRanges := shareOfGroup(slopes.MatMul(powers.Transpose(1, 2)).Mul(raised))
		ofErrors := shareOfGroup(importance.Div(square(scales)))
		scales = s.fromLogs(ofErrors.Log().Sub(ofRanges.Log()).DivScalar(norm+2).Reshape(-1, 1).Add(scales.Log()))
	}
	return scales
}
