package tensortest

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

func testRows(r *rig, dtype tensor.DType) {
	for _, shape := range [][]int{{1, 1}, {5, 7}, {3, 64}, {9, 131}, {2, 4099}} {
		n := shape[1]
		x, other := r.input(dtype, shifted, r.normal, shape...), r.input(dtype, dense, r.normal, shape...)
		weight, dst := r.input(dtype, shifted, r.normal, n), r.output(dtype, dense, shape...)

		const epsilon = 0.1
		roots := tabulate(shape[0], func(row int) float64 {
			return math.Sqrt(sum(n, func(j int) float64 { return x.at(row*n+j) * x.at(row*n+j) })/float64(n) + epsilon)
		})
		r.backend.RMSNorm(dst.View, x.View, weight.View, epsilon)
		r.expect("RMSNorm", dst, func(i int) float64 { return x.at(i) / roots[i/n] * weight.at(i%n) })

		r.backend.SwiGLU(dst.View, x.View, other.View)
		r.expect("SwiGLU", dst, func(i int) float64 { return x.at(i) * sigmoid(x.at(i)) * other.at(i) })

		testDistributions(r, x, other, tolerance(statisticType(dtype)))
		// Logits that overflow a naive exp, behind a masked first class.
		large := func(i int) float64 {
			if n > 1 && i%n == 0 {
				return -inf
			}
			return 100 + r.normal(i)
		}
		testSoftmax(r, r.input(dtype, dense, large, shape...))
	}
}

// testSoftmax returns the rows' log-sum-exps, from the back end and from plain loops.
func testSoftmax(r *rig, x array) (array, []float64) {
	rows, n := x.Shape[0], x.Shape[1]
	want := tabulate(rows, func(row int) float64 { return logSumExp(x.row(row)) })
	lse, dst := r.output(statisticType(x.DType), dense, rows), r.output(x.DType, dense, rows, n)
	r.backend.LogSumExp(lse.View, x.View)
	r.expect("LogSumExp", lse, cycle(want...))
	r.backend.Softmax(dst.View, x.View)
	r.expect("Softmax", dst, func(i int) float64 { return math.Exp(x.at(i) - want[i/n]) })
	return lse, want
}

func testDistributions(r *rig, p, q array, tolerance float64) {
	lseP, wantP := testSoftmax(r, p)
	lseQ, wantQ := testSoftmax(r, q)
	kl := r.output(lseP.DType, dense, lseP.Shape...)
	r.backend.KL(kl.View, p.View, q.View, lseP.View, lseQ.View)
	r.expectWithin("KL", kl, func(row int) float64 {
		return sum(p.Shape[1], func(j int) float64 {
			logP, logQ := p.row(row)[j]-wantP[row], q.row(row)[j]-wantQ[row]
			return math.Exp(logP) * (logP - logQ)
		})
	}, tolerance)
	r.backend.KL(kl.View, p.View, p.View, lseP.View, lseP.View)
	r.expectExactly("KL of equal rows", kl, cycle(0))
}

// An F32 log-sum-exp is off by about 1e-6, which is all that a plain sum of P*log(P/Q) would give here.
func testTinyDivergence(r *rig, dtype tensor.DType) {
	const rows, n = 4, 1000
	p := r.input(dtype, dense, func(i int) float64 { return 20 + r.normal(i) }, rows, n)
	q := r.input(dtype, dense, func(i int) float64 { return p.at(i) + 1e-3*r.normal(i) }, rows, n)
	testDistributions(r, p, q, 1e-3)
}

func testRoPE(r *rig, dtype tensor.DType) {
	for _, shape := range [][]int{{1, 1, 1, 2}, {2, 5, 3, 38}, {1, 9, 2, 128}} {
		tokens, heads, half := shape[1], shape[2], shape[3]/2
		x, dst := r.input(dtype, shifted, r.normal, shape...), r.output(dtype, dense, shape...)
		cos, sin := r.input(dtype, dense, r.normal, tokens, half), r.input(dtype, shifted, r.normal, tokens, half)
		r.backend.RoPE(dst.View, x.View, cos.View, sin.View)
		r.expect("RoPE", dst, func(i int) float64 {
			angle := i/(2*half*heads)%tokens*half + i%half
			if i%(2*half) < half {
				return x.at(i)*cos.at(angle) - x.at(i+half)*sin.at(angle)
			}
			return x.at(i)*cos.at(angle) + x.at(i-half)*sin.at(angle)
		})
	}
}
