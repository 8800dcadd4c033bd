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
	switch level {
	case simd.AVX2:
		useAVX2(set)
	case simd.AVX512:
		useAVX512(set)
	case simd.AVX512BF16:
		useAVX512(set)
		set.Paired, set.Pair, set.Interleave = multiplierBy(2, widthAVX512, multiplyPairsAVX512), pair, interleave
	}
}

func useAVX2(set *Set[float32]) {
	const lanes = 8
	u, b, c := &set.Unary, &set.Binary, &set.Compare
	u[tensor.OpNeg], u[tensor.OpAbs], u[tensor.OpSqrt], u[tensor.OpRound] = negAVX2, absAVX2, sqrtAVX2, roundAVX2
	u[tensor.OpExp], u[tensor.OpSigmoid], u[tensor.OpSiLU] = expAVX2, sigmoidAVX2, siluAVX2
	b[tensor.OpAdd], b[tensor.OpSub], b[tensor.OpMul], b[tensor.OpDiv] = addAVX2, subAVX2, mulAVX2, divAVX2
	b[tensor.OpMin], b[tensor.OpMax] = minimumAVX2, maximumAVX2
	c[tensor.OpEqual] = compareBy(lanes, equalAVX2, c[tensor.OpEqual])
	c[tensor.OpLess] = compareBy(lanes, lessAVX2, c[tensor.OpLess])
	c[tensor.OpLessEqual] = compareBy(lanes, lessEqualAVX2, c[tensor.OpLessEqual])
	set.Fill, set.Affine, set.Where, set.AdamW = fillAVX2, affineAVX2, whereBy(lanes, whereAVX2), adamWBy(adamWAVX2)
	set.Sum, set.SumSquares, set.Min, set.Max = sumAVX2, sumSquaresAVX2, minAVX2, maxAVX2
	set.Find, set.ExpSum, set.Divergence = findBy(skipUnequalAVX2), expSumAVX2, divergenceAVX2
	set.ScaledProduct, set.SwiGLU, set.Rotate = scaledProductAVX2, swiGLUAVX2, rotateAVX2
	set.Transpose, set.Prefetch = transposeBy(lanes, transposeBandAVX2), prefetch
	set.Plain = multiplierBy(1, widthAVX2, multiplyAVX2)
}

func useAVX512(set *Set[float32]) {
	const lanes = 16
	u, b, c := &set.Unary, &set.Binary, &set.Compare
	u[tensor.OpNeg], u[tensor.OpAbs], u[tensor.OpSqrt], u[tensor.OpRound] = negAVX512, absAVX512, sqrtAVX512, roundAVX512
	u[tensor.OpExp], u[tensor.OpSigmoid], u[tensor.OpSiLU] = expAVX512, sigmoidAVX512, siluAVX512
	b[tensor.OpAdd], b[tensor.OpSub], b[tensor.OpMul], b[tensor.OpDiv] = addAVX512, subAVX512, mulAVX512, divAVX512
	b[tensor.OpMin], b[tensor.OpMax] = minimumAVX512, maximumAVX512
	c[tensor.OpEqual] = compareBy(lanes, equalAVX512, c[tensor.OpEqual])
	c[tensor.OpLess] = compareBy(lanes, lessAVX512, c[tensor.OpLess])
	c[tensor.OpLessEqual] = compareBy(lanes, lessEqualAVX512, c[tensor.OpLessEqual])
	set.Fill, set.Affine, set.Where, set.AdamW = fillAVX512, affineAVX512, whereBy(lanes, whereAVX512), adamWBy(adamWAVX512)
	set.Sum, set.SumSquares, set.Min, set.Max = sumAVX512, sumSquaresAVX512, minAVX512, maxAVX512
	set.Find, set.ExpSum, set.Divergence = findBy(skipUnequalAVX512), expSumAVX512, divergenceAVX512
	set.ScaledProduct, set.SwiGLU, set.Rotate = scaledProductAVX512, swiGLUAVX512, rotateAVX512
	set.Transpose, set.Prefetch = transposeBy(lanes, transposeBandAVX512), prefetch
	set.Plain = multiplierBy(1, widthAVX512, multiplyAVX512)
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

func multiplierBy(depth, width int, multiply func(c, a, b *float32, ahead *byte, cStride, aStride, aheadStride, rows, steps int, accumulate bool)) *Multiplier[float32] {
	return &Multiplier[float32]{Depth: depth, Width: width, Multiply: func(t *Tile[float32]) {
		last := t.Rows - 1
		_, _, _ = t.C[last*t.CStride+width-1], t.A[last*t.AStride+t.Steps-1], t.B[t.Steps*width-1]
		// Prefetching an unmapped address is harmless but slow, so there is always a real one.
		ahead, aheadStride := (*byte)(unsafe.Pointer(&t.A[0])), 0
		if len(t.Ahead) > 0 {
			ahead, aheadStride = &t.Ahead[0], t.AheadStride
		}
		multiply(&t.C[0], &t.A[0], &t.B[0], ahead, t.CStride, t.AStride, aheadStride, t.Rows, t.Steps, t.Accumulate)
	}}
}

func pair(words, values []float32) { pairAVX512(words[:(len(values)+1)/2], values) }

func interleave(panels []float32, panelStride int, even, odd []uint16) {
	whole, rest := len(even)/widthAVX512, len(even)%widthAVX512
	_, _ = odd[len(even)-1], panels[(len(even)-1)/widthAVX512*panelStride+widthAVX512-1]
	interleaveAVX512(panels, panelStride, even, odd)
	if rest > 0 {
		var lastEven, lastOdd [widthAVX512]uint16
		copy(lastEven[:], even[len(even)-rest:])
		copy(lastOdd[:], odd[len(even)-rest:len(even)])
		interleaveAVX512(panels[whole*panelStride:], panelStride, lastEven[:], lastOdd[:])
	}
}
