package kernel

import (
	"unsafe"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// The columns in a tile: two vectors under AVX2 and four under AVX-512.
const (
	widthAVX2   = 16
	widthAVX512 = 64
)

func accelerate(set *Set[float32], level simd.Level) {
	switch {
	case level >= simd.AVX512:
		avx512.bind(set, widthAVX512)
	case level == simd.AVX2:
		avx2.bind(set, widthAVX2)
	}
	if level == simd.AVX512BF16 {
		set.Paired, set.Pair = multiplierBy(2, widthAVX512, multiplyPairsAVX512, spreadPairsAVX512), pair
		set.Paired.ExpWords = expPairs
	}
}

// bind replaces the portable kernels with those of one instruction set. The generator writes the tables avx2 and
// avx512.
func (k *assembly) bind(set *Set[float32], width int) {
	u, b, c := &set.Unary, &set.Binary, &set.Compare
	u[tensor.OpNeg], u[tensor.OpAbs], u[tensor.OpSqrt], u[tensor.OpRound] = k.neg, k.abs, k.sqrt, k.round
	u[tensor.OpExp], u[tensor.OpSigmoid], u[tensor.OpSiLU], u[tensor.OpTanh] = k.exp, k.sigmoid, k.silu, k.tanh
	u[tensor.OpReLU] = reluBy(k.maximum)
	b[tensor.OpAdd], b[tensor.OpSub], b[tensor.OpMul], b[tensor.OpDiv] = k.add, k.sub, k.mul, k.div
	b[tensor.OpMin], b[tensor.OpMax] = k.minimum, k.maximum
	c[tensor.OpEqual] = k.compareWithTail(k.equal, c[tensor.OpEqual])
	c[tensor.OpLess] = k.compareWithTail(k.less, c[tensor.OpLess])
	c[tensor.OpLessEqual] = k.compareWithTail(k.lessEqual, c[tensor.OpLessEqual])
	set.Fill, set.Affine, set.Where, set.AdamW = k.fill, k.affine, k.whereWithTail, k.stepAdamW
	set.Sum, set.SumSquares, set.Min, set.Max = k.sum, k.sumSquares, k.min, k.max
	set.Find, set.ExpSum, set.Divergence = k.find, k.expSum, k.divergence
	set.ScaledProduct, set.SwiGLU, set.Rotate = k.scaledProduct, k.swiGLU, k.rotate
	set.Transpose, set.Prefetch = k.transpose, prefetch
	set.Plain = multiplierBy(1, width, k.multiply, k.spread)
	set.Plain.ExpWords = k.expSum
}

type comparison = func(dst []byte, a, b []float32)

// compareWithTail runs the assembly on whole vectors and the portable kernel on the rest.
func (k *assembly) compareWithTail(vectors, tail comparison) comparison {
	return func(dst []byte, a, b []float32) {
		vectors(dst, a, b)
		done := len(dst) &^ (k.lanes - 1)
		tail(dst[done:], a[done:], b[done:])
	}
}

func (k *assembly) whereWithTail(dst []float32, cond []byte, a, b []float32) {
	k.where(dst, cond, a, b)
	done := len(dst) &^ (k.lanes - 1)
	where(dst[done:], cond[done:], a[done:], b[done:])
}

func (k *assembly) stepAdamW(param, grad, mean, variance []float32, step *AdamWStep[float32]) {
	k.adamW(param, grad, mean, variance, (*[8]float32)(unsafe.Pointer(step)))
}

func (k *assembly) find(src []float32, value float32) int {
	skipped := k.skipUnequal(src, value)
	return skipped + find(src[skipped:], value)
}

// transpose covers ragged edges by letting the last band and the last columns overlap the others.
func (k *assembly) transpose(dst []float32, dstStride int, src []float32, srcStride, rows, columns int) {
	lanes, band := k.lanes, k.transposeBand
	if rows < lanes || columns < lanes {
		transpose(dst, dstStride, src, srcStride, rows, columns)
		return
	}
	_, _ = dst[(columns-1)*dstStride+rows-1], src[(rows-1)*srcStride+columns-1]
	for top := 0; top < rows; top += lanes {
		i, j := min(top, rows-lanes), columns-lanes
		band(dst[i:], dstStride, src[i*srcStride:], srcStride, columns)
		if columns%lanes != 0 {
			band(dst[j*dstStride+i:], dstStride, src[i*srcStride+j:], srcStride, lanes)
		}
	}
}

func multiplierBy(
	depth, width int,
	multiply func(
		c, a, b *float32, ahead *byte, cStride, aStride, aheadStride, rows, columns, steps int, accumulate bool,
	),
	spread func(panels *float32, panelStride int, rows *float32, rowStride, steps, count int),
) *Multiplier[float32] {
	by := &Multiplier[float32]{Depth: depth, Width: width}
	by.Multiply = func(t *Tile[float32]) {
		last := t.Rows - 1
		_, _, _ = t.C[last*t.CStride+width-1], t.A[last*t.AStride+t.Steps-1], t.B[t.Steps*width-1]
		// Prefetching an unmapped address is harmless but slow, so there is always a real one.
		ahead, aheadStride := (*byte)(unsafe.Pointer(&t.A[0])), 0
		if len(t.Ahead) > 0 {
			ahead, aheadStride = &t.Ahead[0], t.AheadStride
		}
		multiply(&t.C[0], &t.A[0], &t.B[0], ahead, t.CStride, t.AStride, aheadStride, t.Rows, width-t.Spare, t.Steps,
			t.Accumulate)
	}
	by.Spread = func(panels []float32, panelStride int, rows []float32, rowStride, steps, count int) {
		_, _ = panels[(count-1)*panelStride+steps*width-1], rows[(steps*depth-1)*rowStride+count*width-1]
		spread(&panels[0], panelStride, &rows[0], rowStride, steps, count)
	}
	return by
}

func pair(words, values []float32) { pairAVX512(words[:(len(values)+1)/2], values) }

func expPairs(words, values []float32, shift float32) float32 {
	return expPairsAVX512(words[:len(values)/2], values, shift)
}

// reluBy takes the maximum with a short run of zeros, piece by piece.
func reluBy(maximum func(dst, a, b []float32)) func(dst, src []float32) {
	zeros := make([]float32, 512)
	return func(dst, src []float32) {
		for from := 0; from < len(dst); from += len(zeros) {
			maximum(dst[from:min(len(dst), from+len(zeros))], src[from:], zeros)
		}
	}
}
