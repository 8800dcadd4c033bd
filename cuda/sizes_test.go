//go:build cuda

package cuda

import (
	"flag"
	"math/rand/v2"
	"testing"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/tensor/tensortest"
)

var large = flag.Bool("large", false, "use the sizes of an 8B model and buffers past 4 GiB, which need a real GPU")

// The suite's sizes are too small for reductions in two passes, for many attention tiles,
// or for cuBLAS to choose the kernels that it uses on a model.
func TestLongAxesAgreeWithTheCPU(t *testing.T) {
	tokens, width, vocabulary := 200, 256, 20_000
	if *large {
		tokens, width, vocabulary = 1100, 4096, 128_256
	}
	const exact, fast = 5e-5, 0x1p-5
	type operands struct {
		*tensor.Device
		normal func(shape ...int) *tensor.Tensor
	}
	attention := func(d, dv, window int) func(operands) *tensor.Tensor {
		return func(o operands) *tensor.Tensor {
			q, k, v := o.normal(2, tokens, 4, d), o.normal(2, tokens, 2, d), o.normal(2, tokens, 2, dv)
			return tensor.Attention(q, k, v, tensor.AttentionOptions{Window: window})
		}
	}
	linear := func(o operands) *tensor.Tensor {
		return o.normal(tokens, width).Linear(o.normal(3*width, width).Cast(tensor.BF16))
	}
	throughPacked := func(w tensor.Packed) func(operands) *tensor.Tensor {
		return func(o operands) *tensor.Tensor {
			x := o.normal(tokens, width).Variable()
			y := x.LinearPacked(o.BorrowPacked(w))
			y.BackwardWith(o.normal(y.Shape()...))
			return tensor.Cat(1, y.Detach(), x.Grad())
		}
	}
	nf4 := throughPacked(sampleNF4(seeded(), tensor.BF16, true, 3*width, width))
	fp8 := throughPacked(sampleFP8(seeded(), tensor.BF16, quant.E4M3, []int{3 * width, width}, []int{128, 128}))

	for _, c := range []struct {
		name      string
		precision tensor.Precision
		tolerance float64
		run       func(operands) *tensor.Tensor
	}{
		{"exact linear", tensor.Exact, exact, linear},
		{"fast linear", tensor.Fast, fast, linear},
		{"exact NF4", tensor.Exact, exact, nf4},
		{"fast NF4", tensor.Fast, fast, nf4},
		{"fast FP8", tensor.Fast, fast, fp8},
		{"exact attention", tensor.Exact, exact, attention(128, 128, 0)},
		{"exact attention on the widest heads", tensor.Exact, exact, attention(tensor.MaxHeadDim, tensor.MaxHeadDim, 70)},
		{"flash attention", tensor.Fast, 2 * fast, attention(128, 128, 0)},
		{"flash attention in a window", tensor.Fast, 2 * fast, attention(64, 64, 130)},
		{"flash attention on padded heads", tensor.Fast, 2 * fast, attention(96, 40, 1)},
		{"row sums", tensor.Exact, exact, func(o operands) *tensor.Tensor { return o.normal(3, vocabulary).Abs().Sum(1) }},
		{"column sums", tensor.Exact, exact, func(o operands) *tensor.Tensor {
			return o.normal(2, vocabulary, 5).Abs().Sum(1)
		}},
		{"argmax among ties", tensor.Exact, 0, func(o operands) *tensor.Tensor {
			return o.normal(3, vocabulary, 3).Clamp(-3, 3).ArgMax(1).Cast(tensor.F32)
		}},
		{"softmax", tensor.Exact, exact, func(o operands) *tensor.Tensor { return o.normal(5, vocabulary).Softmax() }},
		{"KL", tensor.Exact, exact, func(o operands) *tensor.Tensor {
			return o.normal(5, vocabulary).KL(o.normal(5, vocabulary))
		}},
		{"index-add", tensor.Exact, 0, func(o operands) *tensor.Tensor {
			rows := o.normal(5*tokens).MulScalar(10).Abs().Clamp(0, 40).Cast(tensor.I32)
			return o.normal(41, 48).IndexAdd(0, rows, o.normal(5*tokens, 48))
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			results := func(backend tensor.Backend, precision tensor.Precision) []float64 {
				d, random := tensor.NewDevice(backend), rand.New(rand.NewPCG(5, 6))
				defer func() { succeed(t, d.Close()) }()
				d.SetPrecision(precision)
				return c.run(operands{d, func(shape ...int) *tensor.Tensor {
					return d.Normal(random, tensor.F32, shape...)
				}}).Float64s()
			}
			succeed(t, tensortest.Compare(results(open(t), c.precision), results(cpu.Default(), tensor.Exact), c.tolerance))
		})
	}
}

func TestIndexesPastFourGibibytes(t *testing.T) {
	if !*large {
		t.Skip("needs -large")
	}
	const rows, columns = 3, 3 << 29
	b := open(t).(*backend)
	table := b.scratch(tensor.Bool, 1, rows, columns)
	b.Fill(table, 0)
	b.Fill(narrowed(narrowed(table, 1, rows-1, 1), 2, columns-2, 1), 1)

	ends, got := b.converted(narrowed(table, 2, columns-3, 3), tensor.Bool), make([]byte, 9)
	succeed(t, b.Read(got, ends))
	if want := "\x00\x00\x00\x00\x00\x00\x00\x01\x00"; string(got) != want {
		t.Errorf("the rows end in %v", got)
	}
}
