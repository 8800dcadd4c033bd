package tensortest

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/requant-project/requant/tensor"
)

// attentionCase is the sizes and the options of one use of attention.
type attentionCase struct {
	batch, tokens, heads, kvHeads, d, dv, window int
	softCap                                      float64
	sinks                                        bool
}

// testAttention holds the forward kernel against plain loops.
func testAttention(r *rig, dtype tensor.DType) {
	for _, c := range []attentionCase{
		{1, 1, 1, 1, 1, 1, 0, 0, false},
		{2, 7, 6, 2, 5, 3, 0, 0, false},
		{1, 9, 2, 2, 8, 8, 1, 0, false},
		{1, 67, 2, 1, 64, 64, 0, 0, false},
		{1, 131, 1, 1, 16, 24, 40, 0, false},
		{1, 18, 1, 1, 128, 128, 100, 0, false},
		{1, 67, 1, 1, 192, 128, 0, 0, false},
		{1, 5, 1, 1, 256, 256, 0, 0, false},
		{1, 5, 1, 1, tensor.MaxHeadDim, tensor.MaxHeadDim, 0, 0, false},
		{1, 70, 1, 1, 16, 16, 20, 0.8, false},
		{1, 70, 2, 1, 8, 8, 3, 0, true},
		{2, 7, 4, 2, 5, 3, 0, 50, true},
	} {
		q := r.input(dtype, dense, r.normal, c.batch, c.tokens, c.heads, c.d)
		k := r.input(dtype, dense, r.normal, c.batch, c.tokens, c.kvHeads, c.d)
		v := r.input(dtype, dense, r.normal, c.batch, c.tokens, c.kvHeads, c.dv)
		views, sink := tensor.AttentionViews{Q: q.View, K: k.View, V: v.View}, cycle(-inf)
		if c.sinks {
			sinks := r.input(statisticType(dtype), shifted, r.normal, c.heads)
			views.Sinks, sink = &sinks.View, sinks.at
		}
		spec := tensor.AttentionSpec{Scale: 0.9 / math.Sqrt(float64(c.d)), Window: c.window, SoftCap: c.softCap}
		want := c.plain(q, k, v, sink, spec.Scale)
		for precision, slack := range []float64{tensor.Exact: 0, tensor.Fast: fastTolerance} {
			out := r.output(dtype, dense, c.batch, c.tokens, c.heads, c.dv)
			views.Out, spec.Precision = out.View, tensor.Precision(precision)
			r.backend.Attention(views, spec)
			name := fmt.Sprintf("%s %+v", precisionNames[precision], c)
			r.expectWithin(name, out, cycle(want...), tolerance(dtype)+slack)
		}
	}
}

func (c attentionCase) plain(q, k, v array, sink source, scale float64) (out []float64) {
	for query := range c.batch * c.tokens * c.heads {
		batch, token, head := query/(c.tokens*c.heads), query/c.heads%c.tokens, query%c.heads
		visible := token + 1
		if c.window > 0 {
			visible = min(visible, c.window)
		}
		keyRow := func(back int) int { return (batch*c.tokens+token-back)*c.kvHeads + head/(c.heads/c.kvHeads) }
		scores := tabulate(visible, func(back int) float64 {
			asked, key := q.row(query), k.row(keyRow(back))
			score := scale * sum(c.d, func(j int) float64 { return asked[j] * key[j] })
			if c.softCap > 0 {
				return c.softCap * math.Tanh(score/c.softCap)
			}
			return score
		})
		total := logSumExp(append(scores, sink(head)))
		mixed := make([]float64, c.dv)
		for back, score := range scores {
			weight := math.Exp(score - total)
			for j, value := range v.row(keyRow(back)) {
				mixed[j] += weight * value
			}
		}
		out = append(out, mixed...)
	}
	return out
}

func attentionCases(random *rand.Rand) (cases []Case) {
	a, b, c := lengths(random)
	for _, use := range []attentionCase{
		{2, c, 2 * a, 2, b, a, 0, 0, false},
		{1, c, 2, 2, a, b, 2 + random.IntN(c), 0, false},
		{1, 3, 1, 1, tensor.MaxHeadDim, tensor.MaxHeadDim, 0, 0, false},
		{2, c, 2 * a, 2, b, a, 0, 0.8, false},
		{2, c, 2 * a, 2, b, a, 0, 0, true},
		// Several tiles of queries, under no window, a short one and one that spans tiles.
		{1, 64 + c, 2, 1, 4, 3, 0, 0, false},
		{2, 64 + c, 1, 1, 3, 4, b, 0, false},
		{1, 128 + c, 2, 1, 4, 4, 64 + b, 0, false},
		{1, 64 + c, 4, 2, 3, 4, b, 1.5, true},
	} {
		cases = append(cases, use.asCase())
	}
	return cases
}

func (c attentionCase) asCase() Case {
	heads := func(count, width int) []int { return []int{c.batch, c.tokens, count, width} }
	shapes := [][]int{heads(c.heads, c.d), heads(c.kvHeads, c.d), heads(c.kvHeads, c.dv)}
	if c.sinks {
		shapes = append(shapes, []int{c.heads})
	}
	return Case{Name: fmt.Sprintf("Attention %+v", c), Shapes: shapes, Op: c.fused, Twin: c.twin}
}

func (c attentionCase) fused(in []*T) *T {
	options := tensor.AttentionOptions{Window: c.window, SoftCap: c.softCap}
	if c.sinks {
		options.Sinks = in[3]
	}
	return tensor.Attention(in[0], in[1], in[2], options)
}

// twin holds the full score matrix.
func (c attentionCase) twin(in []*T) *T {
	d := in[0].Device()
	visible := tensor.FromSlice(d, tabulate(c.tokens*c.tokens, func(i int) bool {
		back := i/c.tokens - i%c.tokens
		return back >= 0 && (c.window == 0 || back < c.window)
	}), c.tokens, c.tokens)
	keyHeads := tabulate(c.heads, func(head int) int32 { return int32(head / (c.heads / c.kvHeads)) })
	repeated := func(x *T) *T { return x.IndexSelect(2, tensor.FromSlice(d, keyHeads)).Transpose(1, 2) }
	query, key, value := in[0].Transpose(1, 2), repeated(in[1]), repeated(in[2])

	scores := query.MatMul(key.Transpose(2, 3)).DivScalar(math.Sqrt(float64(c.d)))
	if c.softCap > 0 {
		scores = scores.DivScalar(c.softCap).Tanh().MulScalar(c.softCap)
	}
	weights := tensor.Where(visible, scores.Exp(), d.Zeros(scores.DType()))
	total := weights.Sum(-1)
	if c.sinks {
		total = total.Add(in[3].Exp().Unsqueeze(1))
	}
	return weights.Div(total.Unsqueeze(-1)).MatMul(value).Transpose(1, 2)
}
