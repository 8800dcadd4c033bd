package tensortest

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/requant-project/requant/tensor"
)

type scanSize struct{ batch, tokens, heads, keyHeads, valueHeads, d, dv int }

// scanOperands are the inputs of the Scan kernel.
type scanOperands struct{ q, k, v, decay, rate array }

func testScan(r *rig, dtype tensor.DType) {
	every := []tensor.ScanSpec{
		{}, {Delta: true}, {Exclusive: true}, {Reverse: true}, {Exclusive: true, Reverse: true},
		{Delta: true, Exclusive: true}, {Delta: true, Exclusive: true, Reverse: true},
	}
	for _, c := range []struct {
		scanSize
		how   arrangement
		specs []tensor.ScanSpec
	}{
		{scanSize{1, 1, 1, 1, 1, 1, 1}, dense, every},
		{scanSize{2, 79, 4, 2, 4, 5, 3}, stepped, every},
		{scanSize{1, 41, 2, 2, 1, 19, 70}, padded, every},
		{scanSize{1, 40, 64, 2, 64, 4, 2}, shifted, every[:2]},
		{scanSize{1, 73, 1, 1, 1, 128, 128}, padded, every[:2]},
		{scanSize{1, 5, 1, 1, 1, tensor.MaxScanDim, 9}, transposed, every[:2]},
	} {
		// Most tokens keep nearly all of the state, so that it matters chunks later. A few wipe it out.
		decay := func(int) float64 { return math.Exp(-0.002 / math.Pow(r.random.Float64(), 2)) }
		key := func(i int) float64 { return r.normal(i) / math.Sqrt(float64(2*c.d)) }
		in := scanOperands{
			q:     r.input(dtype, c.how, r.normal, c.batch, c.tokens, c.keyHeads, c.d),
			k:     r.input(dtype, c.how, key, c.batch, c.tokens, c.keyHeads, c.d),
			v:     r.input(dtype, c.how, r.normal, c.batch, c.tokens, c.valueHeads, c.dv),
			decay: r.input(dtype, c.how, decay, c.batch, c.tokens, c.heads),
			rate:  r.input(dtype, c.how, func(int) float64 { return r.random.Float64() }, c.batch, c.tokens, c.heads),
		}
		for _, spec := range c.specs {
			out := r.output(dtype, dense, c.batch, c.tokens, c.heads, c.dv)
			r.backend.Scan(tensor.ScanViews{
				Q: in.q.View, K: in.k.View, V: in.v.View, Decay: in.decay.View, Rate: in.rate.View, Out: out.View,
			}, spec)
			r.expect(fmt.Sprintf("%+v %+v", c.scanSize, spec), out, cycle(c.plain(in, spec)...))
		}
	}
}

// plain runs the recurrence token by token, for one column of one head's state at a time.
func (s scanSize) plain(in scanOperands, spec tensor.ScanSpec) []float64 {
	out := make([]float64, s.batch*s.tokens*s.heads*s.dv)
	for lane := range s.batch * s.heads * s.dv {
		sequence, head, column := lane/(s.heads*s.dv), lane/s.dv%s.heads, lane%s.dv
		state := make([]float64, s.d)
		read := func(x []float64) float64 { return sum(s.d, func(i int) float64 { return state[i] * x[i] }) }
		for token := range s.tokens {
			if spec.Reverse {
				token = s.tokens - 1 - token
			}
			at := func(heads int) int { return (sequence*s.tokens+token)*heads + head/(s.heads/heads) }
			query, key := in.q.row(at(s.keyHeads)), in.k.row(at(s.keyHeads))
			written := in.v.row(at(s.valueHeads))[column]
			for i := range state {
				state[i] *= in.decay.at(at(s.heads))
			}
			result := read(query)
			if spec.Delta {
				written -= read(key)
			}
			for i := range state {
				state[i] += key[i] * in.rate.at(at(s.heads)) * written
			}
			if !spec.Exclusive {
				result = read(query)
			}
			out[at(s.heads)*s.dv+column] = result
		}
	}
	return out
}

func testCausalConv(r *rig, dtype tensor.DType) {
	for _, c := range []struct {
		how                           arrangement
		batch, tokens, channels, taps int
	}{{dense, 1, 1, 1, 1}, {stepped, 2, 9, 5, 4}, {transposed, 3, 2, 19, 4}, {padded, 1, 5, 2100, 2}} {
		x := r.input(dtype, c.how, r.normal, c.batch, c.tokens, c.channels)
		weight := r.input(dtype, shifted, r.normal, c.taps, c.channels)
		for _, direction := range []int{-1, 1} {
			dst := r.output(dtype, dense, x.Shape...)
			r.backend.CausalConv(dst.View, x.View, weight.View, direction > 0)
			r.expect(fmt.Sprintf("%+v, direction %d", c, direction), dst, func(i int) float64 {
				return sum(c.taps, func(tap int) float64 {
					shift := direction * (c.taps - 1 - tap)
					if token := i/c.channels%c.tokens + shift; token < 0 || token >= c.tokens {
						return 0
					}
					return x.at(i+shift*c.channels) * weight.row(tap)[i%c.channels]
				})
			})
		}
	}
}

func recurrentCases(random *rand.Rand) []Case {
	a, b, c := lengths(random)
	cases := []Case{
		binaryCase("CausalConv", (*T).CausalConv, []int{a, c, b}, []int{b, 4}).withTwin(convolutionTwin),
		binaryCase("CausalConv of two tokens", (*T).CausalConv, []int{1, 2, b}, []int{b, 4}).withTwin(convolutionTwin),
	}
	for _, s := range []scanSize{{2, b, 4, 2, 4, a, 3}, {1, 72 + c, 2, 1, 2, 4, a}, {1, c, 1, 1, 1, 1, 1}} {
		cases = append(cases,
			s.asCase("GatedDeltaRule", tensor.GatedDeltaRule, true), s.asCase("Mamba2Scan", tensor.Mamba2Scan, false))
	}
	return cases
}

func convolutionTwin(in []*T) *T {
	tokens, taps := in[0].Dim(1), in[1].Dim(1)
	padded, total := in[0].Pad(1, taps-1, 0), in[0].MulScalar(0)
	for tap := range taps {
		total = total.Add(padded.Narrow(1, tap, tokens).Mul(in[1].Narrow(1, tap, 1).Squeeze(1)))
	}
	return total
}

func (s scanSize) asCase(name string, op func(query, key, value, logDecay, rate *T) *T, delta bool) Case {
	// Powers of two bring the inputs into a stable range without rounding them.
	prepared := func(op func(query, key, value, logDecay, rate *T) *T) Op {
		return func(in []*T) *T {
			return op(in[0], in[1].MulScalar(0.5), in[2], in[3].Abs().MulScalar(-0.125), in[4].Abs().MulScalar(0.5))
		}
	}
	keys, gates := []int{s.batch, s.tokens, s.keyHeads, s.d}, []int{s.batch, s.tokens, s.heads}
	return Case{
		Name:   fmt.Sprintf("%s %+v", name, s),
		Shapes: [][]int{keys, keys, {s.batch, s.tokens, s.heads, s.dv}, gates, gates},
		Op:     prepared(op),
		Twin:   prepared(func(q, k, v, logDecay, rate *T) *T { return s.twin(q, k, v, logDecay, rate, delta) }),
	}
}

// twin goes token by token, and has every state on its tape.
func (s scanSize) twin(query, key, value, logDecay, rate *T, delta bool) *T {
	d := query.Device()
	keyHeadOf := func(head int) int32 { return int32(head / (s.heads / s.keyHeads)) }
	shared := tensor.FromSlice(d, tabulate(s.heads, keyHeadOf))
	query, key = query.IndexSelect(2, shared).Unsqueeze(-1), key.IndexSelect(2, shared).Unsqueeze(-1)
	decay, state := logDecay.Exp(), d.Zeros(value.DType(), s.batch, 1, s.heads, s.d, s.dv)
	return tensor.Cat(1, tabulate(s.tokens, func(token int) *T {
		now := func(x *T) *T { return x.Narrow(1, token, 1) }
		state = state.Mul(now(decay).Unsqueeze(-1).Unsqueeze(-1))
		written := now(value)
		if delta {
			written = written.Sub(state.Mul(now(key)).Sum(3))
		}
		state = state.Add(now(key).Mul(written.Mul(now(rate).Unsqueeze(-1)).Unsqueeze(3)))
		return state.Mul(now(query)).Sum(3)
	})...)
}

// scanLoad has the heads of Qwen3.5 or of Nemotron-H. It counts the products with the state, which
// are three for the delta rule and two for Mamba-2, and twice as many again for a backward pass.
func scanLoad(tokens int, delta, backward bool) workload {
	op, s, products := tensor.Mamba2Scan, scanSize{heads: 128, keyHeads: 8, d: 128, dv: 64}, 2
	if delta {
		op, s, products = tensor.GatedDeltaRule, scanSize{heads: 32, keyHeads: 16, d: 128, dv: 128}, 3
	}
	return func(d *tensor.Device) (func(), int) {
		key := noise(d, tensor.F32, 1, tokens, s.keyHeads, s.d).DivScalar(math.Sqrt(float64(s.d)))
		value := noise(d, tensor.F32, 1, tokens, s.heads, s.dv)
		rate := noise(d, tensor.F32, 1, tokens, s.heads).Sigmoid()
		logDecay, flops := rate.MulScalar(-0.1), 2*products*tokens*s.heads*s.d*s.dv
		if !backward {
			return func() { op(key, key, value, logDecay, rate) }, flops
		}
		return func() { op(key, key, value.Variable(), logDecay, rate).BackwardWith(value) }, 3 * flops
	}
}
