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

func (k *assembly) bind(set *Set[float32], width int) {
	u, b, c := &set.Unary, &set.Binary, &set.Compare
	u[tensor.OpNeg], u[tensor.OpAbs], u[tensor.OpSqrt], u[tensor.OpRound] = k.neg, k.abs, k.sqrt, k.round
	u[tensor.OpExp], u[tensor.OpSigmoid], u[tensor.OpSiLU], u[tensor.OpTanh] = k.exp, k.sigmoid, k.silu, k.tanh
	b[tensor.OpAdd], b[tensor.OpSub], b[tensor.OpMul], b[tensor.OpDiv] = k.add, k.sub, k.mul, k.div
	b[tensor.OpMin], b[tensor.OpMax] = k.minimum, k.maximum
	c[tensor.OpEqual] = compareBy(k.lanes, k.equal, c[tensor.OpEqual])
	c[tensor.OpLess] = compareBy(k.lanes, k.less, c[tensor.OpLess])
	c[tensor.OpLessEqual] = compareBy(k.lanes, k.lessEqual, c[tensor.OpLessEqual])
	set.Fill, set.Affine, set.Where, set.AdamW = k.fill, k.affine, whereBy(k.lanes, k.where), adamWBy(k.adamW)
	set.Sum, set.SumSquares, set.Min, set.Max = k.sum, k.sumSquares, k.min, k.max
	set.Find, set.ExpSum, set.Divergence = findBy(k.skipUnequal), k.expSum, k.divergence
	set.ScaledProduct, set.SwiGLU, set.Rotate = k.scaledProduct, k.swiGLU, k.rotate
	set.Transpose, set.Prefetch = transposeBy(k.lanes, k.transposeBand), prefetch
	set.Plain = multiplierBy(1, width, k.multiply, k.spread)
	set.Plain.ExpWords = k.expSum
}

func compareBy(lanes int, vectors, rest func(dst []byte, a, b []float32)) func(dst []byte, a, b []float32) {
	return func(dst []byte, a, b []float32) {
		vectors(dst, a, b)
		done := len(dst) &^ (lanes - 1)
		rest(dst[done:], a[done:], b[done:])
	}
}

func whereBy(lanes int, vectors func(dst []float32, cond []byte, a, b []float32)) func([]float32, []byte, []float32, []float32) {
	return func(dst []float32, cond []byte, a, b []float32) {
		vectors(dst, cond, a, b)
		done := len(dst) &^ (lanes - 1)
		where(dst[done:], cond[done:], a[done:], b[done:])
	}
}

func adamWBy(update func(param, grad, mean, variance []float32, step *[8]float32)) func(_, _, _, _ []float32, _ *AdamWStep[float32]) {
	return func(param, grad, mean, variance []float32, step *AdamWStep[float32]) {
		update(param, grad, mean, variance, (*[8]float32)(unsafe.Pointer(step)))
	}
}

func findBy(skip func(src []float32, value float32) int) func([]float32, float32) int {
	return func(src []float32, value float32) int {
		skipped := skip(src, value)
		return skipped + find(src[skipped:], value)
	}
}

// transposeBy covers ragged edges by letting the last band and the last columns overlap the others.
func transposeBy(lanes int, band func(dst []float32, dstStride int, src []float32, srcStride, columns int)) func([]float32, int, []float32, int, int, int) {
	return func(dst []float32, dstStride int, src []float32, srcStride, rows, columns int) {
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
}

func multiplierBy(
	depth, width int,
	multiply func(c, a, b *float32, ahead *byte, cStride, aStride, aheadStride, rows, columns, steps int, accumulate bool),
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
		multiply(&t.C[0], &t.A[0], &t.B[0], ahead, t.CStride, t.AStride, aheadStride, t.Rows, width-t.Spare, t.Steps, t.Accumulate)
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
