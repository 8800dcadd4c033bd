package tensortest

import (
	"math"
	"math/rand/v2"

	"github.com/requant-project/requant/tensor"
)

func layerCases(random *rand.Rand) []Case {
	a, b, c := lengths(random)
	rows, targets := []int{a, b, c}, indices(random, c, a, b)
	const epsilon = 0.01
	rmsNorm := func(x, weight *T) *T { return x.RMSNorm(weight, epsilon) }
	rmsNormTwin := func(in []*T) *T {
		return in[0].Div(in[0].Mul(in[0]).Mean(-1).AddScalar(epsilon).Sqrt().Unsqueeze(-1)).Mul(in[1])
	}
	nllTwin := func(in []*T) *T { return logSoftmax(in[0]).Gather(-1, targets(in[0]).Unsqueeze(-1)).Squeeze(-1).Neg() }
	return []Case{
		binaryCase("RMSNorm", rmsNorm, rows, []int{c}).withTwin(rmsNormTwin),
		binaryCase("RMSNorm of one row", rmsNorm, []int{c}, []int{c}).withTwin(rmsNormTwin),
		binaryCase("SwiGLU", (*T).SwiGLU, rows, rows).withTwin(func(in []*T) *T {
			return in[0].Sigmoid().Mul(in[0]).Mul(in[1])
		}),
		binaryCase("GeGLU", (*T).GeGLU, rows, rows).withTwin(geGLUTwin),
		unaryCase("Softmax", (*T).Softmax, rows...).withTwin(func(in []*T) *T { return logSoftmax(in[0]).Exp() }),
		unaryCase("LogSumExp", (*T).LogSumExp, rows...).withTwin(func(in []*T) *T { return in[0].Exp().Sum(-1).Log() }),
		unaryCase("RoPE", func(x *T) *T {
			return x.RoPE(angles(x).Cos(), angles(x).Sin())
		}, 2, b, a, 2*c).withTwin(ropeTwin),
		unaryCase("NLL", func(x *T) *T { return x.Categorical().NLL(targets(x)) }, rows...).withTwin(nllTwin),
		unaryCase("CrossEntropy", func(x *T) *T { return x.CrossEntropy(targets(x)) }, rows...).
			withTwin(func(in []*T) *T { return nllTwin(in).Mean() }),
		binaryCase("KL of rows", func(p, q *T) *T {
			return p.Categorical().KL(q.Categorical())
		}, rows, rows).withTwin(klTwin),
		binaryCase("KL", (*T).KL, rows, rows).withTwin(func(in []*T) *T { return klTwin(in).Mean() }),
	}
}

func geGLUTwin(in []*T) *T {
	gate, up := in[0], in[1]
	inner := gate.Mul(gate).Affine(0.044715, 1).Mul(gate).MulScalar(math.Sqrt(2 / math.Pi))
	return inner.Tanh().Affine(0.5, 0.5).Mul(gate).Mul(up)
}

func matMulTwin(in []*T) *T { return in[0].Unsqueeze(-1).Mul(in[1].Unsqueeze(-3)).Sum(-2) }

func linearTwin(in []*T) *T { return in[0].Unsqueeze(-2).Mul(in[1]).Sum(-1) }

func logSoftmax(x *T) *T { return x.Sub(x.Exp().Sum(-1).Log().Unsqueeze(-1)) }

func klTwin(in []*T) *T {
	logP := logSoftmax(in[0])
	return logP.Exp().Mul(logP.Sub(logSoftmax(in[1]))).Sum(-1)
}

// angles are [tokens, d/2] for x [batch, tokens, heads, d].
func angles(x *T) *T {
	tokens, half := x.Dim(1), x.Dim(3)/2
	values := tabulate(tokens*half, func(i int) float32 { return float32(i%23) / 4 })
	return tensor.FromSlice(x.Device(), values, tokens, half).Cast(x.DType())
}

func ropeTwin(in []*T) *T {
	turn, halves := angles(in[0]).Unsqueeze(1), in[0].Chunk(-1, 2)
	cos, sin := turn.Cos(), turn.Sin()
	return tensor.Cat(-1, halves[0].Mul(cos).Sub(halves[1].Mul(sin)), halves[1].Mul(cos).Add(halves[0].Mul(sin)))
}
