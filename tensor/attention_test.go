package tensor_test

import (
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/tensor/tensortest"
)

// Biases on queries and keys, as Qwen2 has, give scores in the thousands, which Fast rounds by more than the softmax can bear.
func TestAttentionBackwardSurvivesHugeScoresInFastPrecision(t *testing.T) {
	const tokens, width = 96, 64
	d := newDevice(t)
	d.SetPrecision(tensor.Fast)
	biased := func(seed uint64) *T { return d.Normal(seeded(seed), tensor.F32, 1, tokens, 1, width).AddScalar(200.3) }
	value := d.Normal(seeded(3), tensor.F32, 1, tokens, 1, width).Variable()
	tensor.Attention(biased(1), biased(2), value, tensor.AttentionOptions{}).Sum().Backward()
	// Each query's probabilities add up to one.
	if total := value.Grad().Sum().Item(); !(math.Abs(total/(tokens*width)-1) < 0.05) {
		t.Errorf("the values' gradients add up to %g, want %d", total, tokens*width)
	}
}

// unfused hides a back end's optional kernels.
type unfused struct{ tensor.Backend }

func TestFusedAttentionBackwardMatchesTheComposedOne(t *testing.T) {
	type size struct{ batch, tokens, heads, kvHeads, d, dv, window int }
	gradients := func(backend tensor.Backend, precision tensor.Precision, s size) (all [][]float64) {
		d, random := tensor.NewDevice(backend), seeded(1)
		defer d.Close()
		d.SetPrecision(precision)
		heads := func(count, width int) *T { return d.Normal(random, tensor.F32, s.batch, s.tokens, count, width) }
		in := []*T{heads(s.heads, s.d).Variable(), heads(s.kvHeads, s.d).Variable(), heads(s.kvHeads, s.dv).Variable()}
		tensor.Attention(in[0], in[1], in[2], tensor.AttentionOptions{Window: s.window}).BackwardWith(heads(s.heads, s.dv))
		for _, variable := range in {
			all = append(all, variable.Grad().Float64s())
		}
		return all
	}
	for _, s := range []size{
		{1, 1, 1, 1, 1, 1, 0}, {2, 101, 4, 2, 33, 70, 0}, {1, 643, 1, 1, 8, 5, 0}, {1, 128, 3, 1, 64, 64, math.MaxInt},
		{1, 401, 2, 1, 6, 4, 3}, {1, 450, 1, 1, 16, 16, 130}, {1, 40, 1, 1, 256, 256, 2},
	} {
		want := gradients(unfused{cpu.Default()}, tensor.Exact, s)
		for _, level := range simd.Levels() {
			for precision, tolerance := range []float64{tensor.Exact: 2e-5, tensor.Fast: 0.1} {
				got := gradients(cpu.New(cpu.Options{Threads: 3, Level: level}), tensor.Precision(precision), s)
				if err := tensortest.Compare(slices.Concat(got...), slices.Concat(want...), tolerance); err != nil {
					t.Errorf("%+v on %s, precision %d: %v", s, level, precision, err)
				}
			}
		}
	}
}
