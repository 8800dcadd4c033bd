package kernel

import (
	"math"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// Portable returns the kernels written in Go.
func Portable[T Float]() *Set[T] {
	set := &Set[T]{
		Fill: fill[T], Affine: affine[T], Where: where[T], AdamW: adamW[T],
		Sum: sum[T], SumSquares: sumSquares[T], Min: slices.Min[[]T], Max: slices.Max[[]T], Find: find[T],
		ScaledProduct: scaledProduct[T], SwiGLU: swiGLU[T], Rotate: rotate[T],
		ExpSum: expSum[T], Divergence: divergence[T], Transpose: transpose[T], Prefetch: func([]byte) {},
		Plain: &Multiplier[T]{
			Depth: 1, Width: portableWidth, Multiply: multiply[T], Spread: spread[T], ExpWords: expSum[T],
		},
	}
	for op, f := range unaryFunctions {
		set.Unary[op] = func(dst, src []T) {
			for i := range dst {
				dst[i] = T(f(float64(src[i])))
			}
		}
	}
	set.Binary = [...]func(dst, a, b []T){
		tensor.OpAdd: Pairwise(func(a, b T) T { return a + b }),
		tensor.OpSub: Pairwise(func(a, b T) T { return a - b }),
		tensor.OpMul: Pairwise(func(a, b T) T { return a * b }),
		tensor.OpDiv: Pairwise(func(a, b T) T { return a / b }),
		tensor.OpMin: Pairwise(func(a, b T) T { return min(a, b) }),
		tensor.OpMax: Pairwise(func(a, b T) T { return max(a, b) }),
	}
	set.Compare[tensor.OpEqual] = Pairwise(func(a, b T) byte { return Truth(a == b) })
	set.Compare[tensor.OpLess] = Pairwise(func(a, b T) byte { return Truth(a < b) })
	set.Compare[tensor.OpLessEqual] = Pairwise(func(a, b T) byte { return Truth(a <= b) })
	return set
}

var unaryFunctions = [...]func(float64) float64{
	tensor.OpNeg:      func(x float64) float64 { return -x },
	tensor.OpAbs:      math.Abs,
	tensor.OpSign:     sign,
	tensor.OpExp:      math.Exp,
	tensor.OpLog:      math.Log,
	tensor.OpSqrt:     math.Sqrt,
	tensor.OpTanh:     math.Tanh,
	tensor.OpSigmoid:  func(x float64) float64 { return 1 / (1 + math.Exp(-x)) },
	tensor.OpSiLU:     silu,
	tensor.OpGELU:     func(x float64) float64 { return x / 2 * math.Erfc(-x/math.Sqrt2) },
	tensor.OpReLU:     func(x float64) float64 { return max(x, 0) },
	tensor.OpSin:      math.Sin,
	tensor.OpCos:      math.Cos,
	tensor.OpErf:      math.Erf,
	tensor.OpSoftplus: softplus,
	tensor.OpRound:    math.RoundToEven,
}

func sign(x float64) float64 {
	if x == 0 || math.IsNaN(x) {
		return x
	}
	return math.Copysign(1, x)
}

func softplus(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }

func silu(x float64) float64 { return x / (1 + math.Exp(-x)) }

// Pairwise makes a kernel of a function of two elements.
func Pairwise[T, Result any](f func(a, b T) Result) func(dst []Result, a, b []T) {
	return func(dst []Result, a, b []T) {
		for i := range dst {
			dst[i] = f(a[i], b[i])
		}
	}
}

// Truth is the stored form of a Bool.
func Truth(holds bool) byte {
	if holds {
		return 1
	}
	return 0
}

func fill[T Float](dst []T, value T) {
	for i := range dst {
		dst[i] = value
	}
}

func affine[T Float](dst, src []T, scale, shift T) {
	for i := range dst {
		dst[i] = T(float64(src[i])*float64(scale) + float64(shift))
	}
}

func where[T Float](dst []T, cond []byte, a, b []T) {
	for i := range dst {
		if cond[i] != 0 {
			dst[i] = a[i]
		} else {
			dst[i] = b[i]
		}
	}
}

func adamW[T Float](param, grad, mean, variance []T, step *AdamWStep[T]) {
	for i := range param {
		g := grad[i]
		mean[i] = step.Beta1*mean[i] + step.Rest1*g
		variance[i] = step.Beta2*variance[i] + step.Rest2*g*g
		root := T(math.Sqrt(float64(variance[i])))/step.RootCorrection + step.Epsilon
		// The conversion keeps arm64 from fusing the decay, which PyTorch rounds by itself.
		param[i] = T(param[i]*step.Decay) - step.StepSize*mean[i]/root //nolint:unconvert // see above
	}
}

func sum[T Float](src []T) T {
	var total float64
	for _, x := range src {
		total += float64(x)
	}
	return T(total)
}

func sumSquares[T Float](src []T) T {
	var total float64
	for _, x := range src {
		total += float64(x) * float64(x)
	}
	return T(total)
}

func find[T Float](src []T, value T) int {
	return slices.IndexFunc(src, func(x T) bool { return x == value || math.IsNaN(float64(x)) })
}

func scaledProduct[T Float](dst, a, b []T, scale T) {
	for i := range dst {
		dst[i] = a[i] * scale * b[i]
	}
}

func swiGLU[T Float](dst, gate, up []T) {
	for i := range dst {
		dst[i] = T(silu(float64(gate[i])) * float64(up[i]))
	}
}

func rotate[T Float](cos, sin, dst, x []T) {
	half := len(cos)
	for i := range cos {
		a, b := x[i], x[i+half]
		dst[i], dst[i+half] = a*cos[i]-b*sin[i], b*cos[i]+a*sin[i]
	}
}

func expSum[T Float](dst, src []T, shift T) T {
	for i := range dst {
		dst[i] = T(math.Exp(float64(src[i] - shift)))
	}
	return sum(dst)
}

func divergence[T Float](p, q []T, lseP, lseQ T) T {
	var total float64
	for i := range p {
		logP, logQ := float64(p[i])-float64(lseP), float64(q[i])-float64(lseQ)
		switch gap, mass := logP-logQ, math.Exp(logP); {
		case mass == 0:
			total += math.Exp(logQ)
		case math.Abs(gap) < 1:
			total += mass * (math.Expm1(-gap) + gap)
		default:
			total += mass*gap - mass + math.Exp(logQ)
		}
	}
	return T(total)
}

func transpose[T Float](dst []T, dstStride int, src []T, srcStride, rows, columns int) {
	for j := range columns {
		for i := range rows {
			dst[j*dstStride+i] = src[i*srcStride+j]
		}
	}
}

const portableWidth = 8

func spread[T Float](panels []T, panelStride int, rows []T, rowStride, steps, count int) {
	for step := range steps {
		for panel := range count {
			dst := panels[panel*panelStride+step*portableWidth:][:portableWidth]
			copy(dst, rows[step*rowStride+panel*portableWidth:])
		}
	}
}

func multiply[T Float](t *Tile[T]) {
	for row := range t.Rows {
		var s0, s1, s2, s3, s4, s5, s6, s7 T
		for step, a := range t.A[row*t.AStride:][:t.Steps] {
			b := (*[portableWidth]T)(t.B[step*portableWidth:])
			s0, s1, s2, s3 = s0+a*b[0], s1+a*b[1], s2+a*b[2], s3+a*b[3]
			s4, s5, s6, s7 = s4+a*b[4], s5+a*b[5], s6+a*b[6], s7+a*b[7]
		}
		c := t.C[row*t.CStride:]
		for j, total := range [portableWidth]T{s0, s1, s2, s3, s4, s5, s6, s7} {
			if t.Accumulate {
				total += c[j]
			}
			c[j] = total
		}
	}
}
