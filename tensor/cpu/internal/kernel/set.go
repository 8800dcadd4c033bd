// Package kernel holds the CPU back end's innermost loops, over plain slices. Each has a
// portable form, generic over the float type, that is the oracle for its assembly twins.
package kernel

import (
	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

//go:generate go run -C ../../../../internal/simd/gen ./cpu -pkg kernel -out ../../../tensor/cpu/internal/kernel/vector_amd64.s -stubs ../../../tensor/cpu/internal/kernel/vector_amd64.go

// Float is a type that kernels compute in.
type Float interface{ float32 | float64 }

// Set is the kernels of one instruction set. The first slice gives the length, and an
// output may be the very slice that an input is.
type Set[T Float] struct {
	Unary   [tensor.OpRound + 1]func(dst, src []T)
	Binary  [tensor.OpMax + 1]func(dst, a, b []T)
	Compare [tensor.OpLessEqual + 1]func(dst []byte, a, b []T)
	Fill    func(dst []T, value T)
	Affine  func(dst, src []T, scale, shift T)
	Where   func(dst []T, cond []byte, a, b []T)
	AdamW   func(param, grad, mean, variance []T, step *AdamWStep[T])

	Sum, SumSquares func(src []T) T
	// Min and Max return NaN if src holds one.
	Min, Max func(src []T) T
	// Find returns the index of the first element that is NaN or equals value. There must be one.
	Find func(src []T, value T) int

	// ScaledProduct writes a*scale*b.
	ScaledProduct func(dst, a, b []T, scale T)
	SwiGLU        func(dst, gate, up []T)
	// Rotate turns each pair x[i], x[i+len(cos)] by its angle.
	Rotate func(cos, sin, dst, x []T)
	// ExpSum writes exp(src-shift) and returns its sum.
	ExpSum func(dst, src []T, shift T) T
	// Divergence sums P*log(P/Q) - P + Q, where P = exp(p-lseP) and Q = exp(q-lseQ). Over a
	// whole row that is the KL divergence, but no term is negative, so nothing cancels and
	// the rounding of the log-sum-exps matters only in the second order.
	Divergence func(p, q []T, lseP, lseQ T) T

	// Transpose sets dst[j*dstStride+i] = src[i*srcStride+j] for i < rows and j < columns.
	Transpose func(dst []T, dstStride int, src []T, srcStride, rows, columns int)
	// Prefetch asks for memory to be brought into the cache.
	Prefetch func(memory []byte)
	// Plain multiplies in T. Paired multiplies BF16 pairs, and is nil where the CPU cannot.
	Plain, Paired *Multiplier[T]
	// Pair rounds values to BF16, two to a word, and pads half a word with zero. Like the dot
	// product, it takes subnormals for zero. It is set along with Paired.
	Pair func(words, values []T)
}

// AdamWStep is tensor.AdamWStep rounded to T. The rests are 1-Beta, taken before rounding.
type AdamWStep[T Float] struct {
	Beta1, Rest1, Beta2, Rest2, Epsilon, Decay, StepSize, RootCorrection T
}

// TileRows is the most rows in a tile of a product.
const TileRows = 6

// ExpRun divides the number of values that ExpWords takes.
const ExpRun = 32

// Multiplier is the micro-kernel of the matrix product. It reads words the size of a T,
// each holding Depth neighbours along the summed axis; one word of each row is a step.
type Multiplier[T Float] struct {
	Depth int
	// Width is the number of columns in a tile.
	Width    int
	Multiply func(*Tile[T])
	// Spread turns rows [steps*Depth, count*Width] into count panels of [steps, Width] words.
	Spread func(panels []T, panelStride int, rows []T, rowStride, steps, count int)
	// ExpWords writes exp(values-shift) as words, to their accuracy, and returns its sum. There are
	// Depth values for each word, and a multiple of ExpRun in all.
	ExpWords func(words, values []T, shift T) T
}

// Tile is one call of a micro-kernel: C [Rows, Width] = A [Rows, Steps] x B [Steps, Width].
type Tile[T Float] struct {
	C, A, B          []T
	CStride, AStride int
	Rows, Steps      int
	// Spare is how many of C's last columns nobody reads. They may or may not be written.
	Spare int
	// Accumulate adds the product to C instead of replacing it.
	Accumulate bool
	// Ahead is memory that is needed later. Each step may prefetch AheadStride more bytes of it.
	Ahead       []byte
	AheadStride int
}

// For returns the fastest F32 kernels that a level allows.
func For(level simd.Level) *Set[float32] {
	set := Portable[float32]()
	accelerate(set, level)
	return set
}
