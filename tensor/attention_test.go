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

// Biases on queries and keys, as Qwen2 has, give scores in the thousands.
// Fast rounds those by more than a softmax can bear.
func TestAttentionBackwardSurvivesHugeScoresInFastPrecision(t *testing.T) {
	const tokens, width = 96, 64
	d := newDevice(t)
	d.SetPrecision(tensor.Fast)
	biased := func(seed uint64) *T { return d.Normal(seeded(seed), tensor.F32, 1, tokens, 1, width).AddScalar(200.3) }
	value := d.Normal(seeded(3), tensor.F32, 1, tokens, 1, width).Variable()
	tensor.Attention(biased(1), biased(2), value, tensor.AttentionOptions{}).Sum().Backward()
	// Each query's probabilities add up to one.
	if total := value.Grad().Sum().Item(); !(math.Abs(total/(tokens*width)-1) < 1e-3) {
		t.Errorf("the values' gradients add up to %g, want %d", total, tokens*width)
	}
}

// unfused hides a back end's optional kernels.
type unfused struct{ tensor.Backend }

type attentionCase struct {
	batch, tokens, heads, kvHeads, d, dv, window int
	softCap                                      float64
	sinks                                        bool
}

// gradients are those of the query, the key, the value and any sinks.
func (c attentionCase) gradients(backend tensor.Backend, precision tensor.Precision) (all [][]float64) {
	d, random := tensor.NewDevice(backend), seeded(1)
	defer d.Close()
	d.SetPrecision(precision)
	heads := func(count, width int) *T { return d.Normal(random, tensor.F32, c.batch, c.tokens, count, width) }
	in := []*T{heads(c.heads, c.d).Variable(), heads(c.kvHeads, c.d).Variable(), heads(c.kvHeads, c.dv).Variable()}
	options := tensor.AttentionOptions{Window: c.window, SoftCap: c.softCap}
	if c.sinks {
		options.Sinks = d.Normal(random, tensor.F32, c.heads).Variable()
		in = append(in, options.Sinks)
	}
	tensor.Attention(in[0], in[1], in[2], options).BackwardWith(heads(c.heads, c.dv))
	for _, variable := range in {
		all = append(all, variable.Grad().Float64s())
	}
	return all
}

func TestFusedAttentionBackwardMatchesTheComposedOne(t *testing.T) {
	for _, c := range []attentionCase{
		{1, 1, 1, 1, 1, 1, 0, 0, false},
		{2, 101, 4, 2, 33, 70, 0, 0, false},
		{1, 643, 1, 1, 8, 5, 0, 0, false},
		{1, 128, 3, 1, 64, 64, math.MaxInt, 0, false},
		{1, 401, 2, 1, 6, 4, 3, 0, false},
		{1, 450, 1, 1, 16, 16, 130, 0, false},
		{1, 40, 1, 1, tensor.MaxHeadDim, tensor.MaxHeadDim, 2, 0, false},
		{1, 150, 2, 1, 16, 16, 70, 1.5, false},
		{2, 150, 6, 2, 16, 8, 5, 0, true},
		{2, 70, 4, 4, 8, 8, 0, 0.7, true},
	} {
		want := c.gradients(unfused{cpu.Default()}, tensor.Exact)
		for _, level := range simd.Levels() {
			options := cpu.Options{Threads: 3, Level: level}
			exact := c.gradients(cpu.New(options), tensor.Exact)
			if err := tensortest.Compare(slices.Concat(exact...), slices.Concat(want...), 2e-5); err != nil {
				t.Errorf("%+v on %s: %v", c, level, err)
			}
			// Fast rounds each operand to BF16, by up to 2⁻⁸. A single element can be off by many times that,
			// where terms cancel, so the bound is on each gradient as a whole.
			for input, fast := range c.gradients(cpu.New(options), tensor.Fast) {
				if miss, size := distance(fast, want[input]); !(miss <= 0x1p-7*size) {
					t.Errorf("%+v on %s: Fast misses gradient %d, of norm %g, by %g", c, level, input, size, miss)
				}
			}
		}
	}
}

// distance returns the Euclidean norms of got - want and of want.
func distance(got, want []float64) (miss, size float64) {
	for i := range want {
		miss = math.Hypot(miss, got[i]-want[i])
		size = math.Hypot(size, want[i])
	}
	return miss, size
}

// A sink far below the scores changes nothing, and one far above them takes all of the probability.
func TestAttentionTakesExtremeSinks(t *testing.T) {
	for _, backend := range []tensor.Backend{cpu.Default(), unfused{cpu.Default()}} {
		d := tensor.NewDevice(backend)
		x := d.Normal(seeded(1), tensor.F32, 1, 70, 3, 4)
		query, sinks := x.Copy().Variable(), floats(d, float32(math.Inf(-1)), -1e4, 1e4).Variable()
		out := tensor.Attention(query, x, x, tensor.AttentionOptions{Window: 9, Sinks: sinks})
		want := tensor.Attention(x, x, x, tensor.AttentionOptions{Window: 9}).Mul(floats(d, 1, 1, 0).Unsqueeze(1))
		if err := tensortest.Compare(out.Float64s(), want.Float64s(), 0); err != nil {
			t.Error(err)
		}
		out.Sum().Backward()
		if grads := sinks.Grad().Float64s(); !slices.Equal(grads, []float64{0, 0, 0}) {
			t.Errorf("the sinks' gradients are %v, want zeros", grads)
		}
		if total := query.Grad().Sum().Item(); math.IsNaN(total) {
			t.Error("the queries' gradients hold NaN")
		}
		d.Close()
	}
}
