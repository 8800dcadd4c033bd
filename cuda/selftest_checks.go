//go:build cuda

package cuda

import (
	"fmt"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

type results = []*tensor.Tensor

func checks() []check {
	all := []check{
		{"the F32 matrix product", tensor.Exact, sumTolerance, checkProducts(tensor.F32)},
		{"F32 attention", tensor.Exact, sumTolerance, checkAttentionGradients},
		{"an elementwise kernel", tensor.Exact, sumTolerance, checkElementwise},
		{"a kernel over rows", tensor.Exact, sumTolerance, checkRows},
		{"a reduction or a gather", tensor.Exact, sumTolerance, checkIndexing},
		{"a recurrent kernel", tensor.Exact, sumTolerance, checkRecurrent},
		{"AdamW", tensor.Exact, sumTolerance, checkAdamW},
		{"the Cholesky factor", tensor.Exact, sumTolerance, checkCholesky},
		{"rounding to a grid", tensor.Exact, sumTolerance, checkRounding},
		{"a merged launch", tensor.Exact, sumTolerance, checkMerging},
		{"NF4 decoding", tensor.Exact, 0, func(in inputs) results {
			return in.unpack(sampleNF4(in.random, tensor.BF16, true, 24, 96), sampleNF4(in.random, tensor.F16, false, 5, 27))
		}},
		{"FP8 decoding", tensor.Exact, 0, func(in inputs) results {
			return in.unpack(
				sampleFP8(in.random, tensor.BF16, quant.E4M3, []int{24, 96}, []int{16, 32}),
				sampleFP8(in.random, tensor.F16, quant.E5M2, []int{5, 27}, []int{2, 9}))
		}},
		{"4-bit integer decoding", tensor.Exact, 0, func(in inputs) results {
			return in.unpack(sampleInt4(in.random, tensor.BF16, 24, 96, 32), sampleInt4(in.random, tensor.F16, 5, 28, 14))
		}},
	}
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F16} {
		all = append(all,
			check{fmt.Sprintf("the %v matrix product", dtype), tensor.Fast, sumTolerance, checkProducts(dtype)},
			check{fmt.Sprintf("%v attention", dtype), tensor.Fast, flashTolerance, checkFlash(dtype)})
	}
	return all
}

// unpack decodes whole weights. Those of an odd width take another kernel.
func (in inputs) unpack(weights ...tensor.Packed) (decoded results) {
	for _, w := range weights {
		decoded = append(decoded, in.BorrowPacked(w).Unpack(0, w.Shape()[0]))
	}
	return decoded
}

// checkProducts multiplies as a linear layer does, by a transposed weight, and then a batch.
func checkProducts(dtype tensor.DType) func(inputs) results {
	return func(in inputs) results {
		return results{
			in.normal(dtype, 48, 128).Linear(in.normal(dtype, 80, 128).Cast(dtype)),
			in.normal(dtype, 3, 16, 32).MatMul(in.normal(dtype, 3, 32, 24).Cast(dtype)),
		}
	}
}

// Attention's checks span two tiles of tokens.
const checkedTokens = attentionTile + 9

func checkFlash(dtype tensor.DType) func(inputs) results {
	return func(in inputs) (all results) {
		heads := func(width int) *tensor.Tensor { return in.normal(dtype, 1, checkedTokens, 1, width).Cast(dtype) }
		for _, width := range []int{64, 128, 192} {
			all = append(all, tensor.Attention(heads(width), heads(width), heads(min(width, 128)), tensor.AttentionOptions{}))
		}
		return all
	}
}

func checkAttentionGradients(in inputs) results {
	attend := func(x results) *tensor.Tensor { return tensor.Attention(x[0], x[1], x[2], tensor.AttentionOptions{}) }
	heads := func() *tensor.Tensor { return in.floats(1, checkedTokens, 1, 8) }
	return in.withGradients(attend, heads(), heads(), heads())
}

func checkElementwise(in inputs) results {
	x, y := in.floats(1, 5, 2, 8), in.floats(1, 5, 2, 8)
	return results{
		x.Tanh().Affine(2, 1).Mul(y), tensor.Where(x.Less(y), x, in.Full(tensor.F32, 3)), x.SwiGLU(y),
		x.Transpose(1, 3).Cast(tensor.BF16), x.RoPE(in.floats(5, 4), in.floats(5, 4)),
	}
}

func checkRows(in inputs) results {
	x := in.floats(3, 300)
	return results{x.RMSNorm(in.floats(300), 1e-5), x.Softmax(), x.LogSumExp(), x.KL(in.floats(3, 300))}
}

func checkIndexing(in inputs) results {
	x, index := in.floats(5, 300), tensor.FromSlice(in.Device, []int32{4, 0, 4})
	_, largest := x.TopK(3)
	return results{x.Sum(1), x.ArgMin(0), largest, x.IndexSelect(0, index), x.IndexAdd(0, index, in.floats(3, 300))}
}

func checkRecurrent(in inputs) results {
	heads := func() *tensor.Tensor { return in.floats(1, 5, 1, 8).MulScalar(0.3) }
	deltaRule := func(x results) *tensor.Tensor { return tensor.GatedDeltaRule(x[0], x[1], x[2], x[3], x[4]) }
	logDecay, beta := in.floats(1, 5, 1).Abs().Neg(), in.floats(1, 5, 1).Sigmoid()
	return append(in.withGradients(deltaRule, heads(), heads(), heads(), logDecay, beta),
		in.floats(1, 9, 6).CausalConv(in.floats(6, 4)))
}

func checkAdamW(in inputs) results {
	x := in.floats(40).Variable()
	optimizer := tensor.NewAdamW(x)
	optimizer.LearningRate = 0.5
	x.Mul(x).Sum().Backward()
	optimizer.Step()
	return results{x}
}

func checkCholesky(in inputs) results {
	const width = tensor.PanelRows + 8
	gram := in.Zeros(tensor.F32, width, width)
	gram.AddGram(in.floats(8, width))
	return results{gram.Cholesky(in.Full(tensor.F32, 8, width))}
}

func checkRounding(in inputs) results {
	const rows, columns, candidates = 8, 5, tensor.CandidateMultiple
	w := in.eighths(rows, columns)
	// Each row passes half of its error to the one before it.
	upper := make([]float32, rows*rows)
	for i := range rows {
		upper[i*rows+min(i+1, rows-1)] = 0.5
		upper[i*rows+i] = 1
	}
	factor := tensor.FromSlice(in.Device, upper, rows, rows)
	step := func(shape ...int) *tensor.Tensor { return in.Full(tensor.F32, 0.5, shape...) }
	zero := func(shape ...int) *tensor.Tensor { return in.floats(shape...).Affine(3, 8).Round() }
	groupErrors, _ := w.RoundGroups(factor, step(1, columns, candidates), zero(1, columns, candidates), nil)
	bytes, codes := make([]byte, w.Len()), []float32{}
	w.Affine(4, 8).ReadCodes(bytes, nil)
	for _, code := range bytes {
		codes = append(codes, float32(code))
	}
	return results{
		w.Affine(4, 8).Snap(nil), tensor.FromSlice(in.Device, codes), groupErrors,
		w.Unsqueeze(0).GridErrors(in.floats(1, rows).Abs(), step(2, 1, columns), zero(2, 1, columns), nil),
		w.RoundPanel(nil, factor, step(rows, columns), zero(rows, columns), nil),
	}
}

func checkMerging(in inputs) results {
	x := in.floats(3, 8, 8)
	return tensor.Map(in.Device, x.Dim(0), 0, func(i int) *tensor.Tensor {
		own := x.Narrow(0, i, 1).Squeeze(0)
		return own.MatMul(own.Tanh()).Sum(0).Keep()
	})
}
