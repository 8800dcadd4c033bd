package cpu

import (
	"fmt"
	"math"
	"testing"

	"github.com/requant-project/requant/tensor"
)

func (r *rig) attentionViews(dtype tensor.DType, batch, tokens, heads, kvHeads, d, dv int) tensor.AttentionViews {
	return tensor.AttentionViews{
		Q: r.normal(dtype, batch, tokens, heads, d), K: r.normal(dtype, batch, tokens, kvHeads, d),
		V: r.normal(dtype, batch, tokens, kvHeads, dv), Out: r.empty(dtype, batch, tokens, heads, dv),
	}
}

func (r *rig) naiveAttention(at tensor.AttentionViews, spec tensor.AttentionSpec) []float64 {
	tokens, heads, kvHeads, d, dv := at.Q.Shape[1], at.Q.Shape[2], at.K.Shape[2], at.Q.Shape[3], at.V.Shape[3]
	q, k, v := r.values(at.Q), r.values(at.K), r.values(at.V)
	out := make([]float64, count(at.Out))
	for row := range len(out) / dv {
		b, i, h := row/heads/tokens, row/heads%tokens, row%heads
		var sum float64
		for j := i; j >= 0 && (spec.Window == 0 || j > i-spec.Window); j-- {
			key, score := (b*tokens+j)*kvHeads+h/(heads/kvHeads), 0.0
			for x := range d {
				score += q[row*d+x] * k[key*d+x]
			}
			weight := math.Exp(score * spec.Scale)
			sum += weight
			for x := range dv {
				out[row*dv+x] += weight * v[key*dv+x]
			}
		}
		for x := range dv {
			out[row*dv+x] /= sum
		}
	}
	return out
}

func TestAttentionAcrossBlocks(t *testing.T) {
	eachLevel(t, func(t *testing.T, r *rig) {
		// batch, tokens, heads, kvHeads, d, dv, window
		for _, c := range [][7]int{
			{1, 1, 1, 1, 1, 1, 0}, {2, 101, 4, 2, 33, 70, 0}, {1, 1101, 1, 1, 8, 5, 0},
			{1, 1101, 2, 1, 6, 4, 3}, {1, 700, 1, 1, 16, 16, 150}, {1, 40, 1, 1, 256, 256, 1},
		} {
			at := r.attentionViews(tensor.F32, c[0], c[1], c[2], c[3], c[4], c[5])
			spec := tensor.AttentionSpec{Scale: 1 / math.Sqrt(float64(c[4])), Window: c[6]}
			wantOut := r.naiveAttention(at, spec)
			for precision, tolerance := range []float64{tensor.Exact: 5e-6, tensor.Fast: 4e-2} {
				spec.Precision = tensor.Precision(precision)
				r.Attention(at, spec)
				r.expect(fmt.Sprint("output ", c, spec), at.Out, wantOut, tolerance)
			}
		}
	})
}

// Scores that climb by 40 from block to block outgrow any earlier shift.
func TestAttentionFollowsRisingScores(t *testing.T) {
	const tokens = 3*keyBlock + 9
	eachLevel(t, func(t *testing.T, r *rig) {
		at, keys := r.attentionViews(tensor.F32, 1, tokens, 1, 1, 1, 3), make([]float64, tokens)
		for i := range keys {
			keys[i] = float64(i/keyBlock*40 + i%4)
		}
		r.Fill(at.Q, 1)
		at.K = r.view(tensor.F32, keys, at.K.Shape...)
		want := r.naiveAttention(at, tensor.AttentionSpec{Scale: 1})
		for precision, tolerance := range []float64{tensor.Exact: 5e-6, tensor.Fast: 2e-2} {
			r.Attention(at, tensor.AttentionSpec{Scale: 1, Precision: tensor.Precision(precision)})
			r.expect(fmt.Sprint("precision ", precision), at.Out, want, tolerance)
		}
	})
}

// An F32 log-sum-exp is off by about 1e-6, so a plain sum of P*log(P/Q) would be all noise here.
func TestKLIsAccurateWhenTiny(t *testing.T) {
	const n = 150_001
	logSumExp := func(logits []float64) float64 {
		var sum float64
		for _, x := range logits {
			sum += math.Exp(x)
		}
		return math.Log(sum)
	}
	eachLevel(t, func(t *testing.T, r *rig) {
		for _, noise := range []float64{0, 1e-4, 1e-3, 0.3, 3} {
			p, q := r.normal(tensor.F32, 1, n), r.normal(tensor.F32, 1, n)
			r.Affine(p, p, 3, 10)
			r.Affine(q, q, noise, 0)
			r.Binary(tensor.OpAdd, q, q, p)
			ps, qs, want := r.values(p), r.values(q), 0.0
			normP, normQ := logSumExp(ps), logSumExp(qs)
			for i := range ps {
				want += math.Exp(ps[i]-normP) * (ps[i] - normP - (qs[i] - normQ))
			}
			kl, lseP, lseQ := r.empty(tensor.F32, 1), r.empty(tensor.F32, 1), r.empty(tensor.F32, 1)
			r.LogSumExp(lseP, p)
			r.LogSumExp(lseQ, q)
			r.KL(kl, p, q, lseP, lseQ)
			r.expect("lse", lseP, []float64{normP}, 2e-6)
			r.expect(fmt.Sprint("noise ", noise), kl, []float64{want}, 1e-5*want+min(noise, 3e-12))
		}
	})
}
