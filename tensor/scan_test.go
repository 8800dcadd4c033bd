package tensor_test

import (
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/tensortest"
)

var scans = map[string]func(query, key, value, logDecay, rate *T) *T{
	"GatedDeltaRule": tensor.GatedDeltaRule, "Mamba2Scan": tensor.Mamba2Scan,
}

// scanInputs draws the inputs of a scan of one head, with log decays around -strength.
func scanInputs(d *tensor.Device, dtype tensor.DType, tokens, width int, strength float64) (in []*T) {
	random := seeded(1)
	normal := func(shape ...int) *T {
		return d.Normal(random, tensor.F32, slices.Concat([]int{1, tokens, 1}, shape)...)
	}
	for _, values := range []*T{
		normal(width), normal(width).RMSNorm(d.Full(tensor.F32, 1/float64(width), width), 0), normal(width),
		normal().Sigmoid().Affine(-strength, -strength/2), normal().Sigmoid(),
	} {
		in = append(in, values.Cast(dtype).Variable())
	}
	return in
}

func TestScansHoldNoStateForEachToken(t *testing.T) {
	const tokens, width = 200, 128
	for name, op := range scans {
		d := newDevice(t)
		in := scanInputs(d, tensor.F32, tokens, width, 0.1)
		d.ResetPeak()
		before := d.LiveBytes()
		op(in[0], in[1], in[2], in[3], in[4]).Sum().Backward()
		if vectors := (d.PeakBytes() - before) / (4 * tokens * width); vectors > 20 {
			t.Errorf("%s holds %d vectors for each token, where a state is %d", name, vectors, width)
		}
	}
}

// Real heads range from forgetting within a token to remembering thousands.
func TestScanGradientsStayAccurateAtAnyDecay(t *testing.T) {
	for name, op := range scans {
		for _, strength := range []float64{0.001, 1, 20} {
			gradients := func(dtype tensor.DType) (all [][]float64) {
				in := scanInputs(newDevice(t), dtype, 1000, 8, strength)
				op(in[0], in[1], in[2], in[3], in[4]).BackwardWith(in[0].Detach())
				for _, variable := range in {
					all = append(all, variable.Grad().Float64s())
				}
				return all
			}
			want := gradients(tensor.F64)
			for input, got := range gradients(tensor.F32) {
				if err := tensortest.Compare(got, want[input], 5e-5); err != nil {
					t.Errorf("%s, log decay -%g, input %d: %v", name, strength, input, err)
				}
			}
		}
	}
}
