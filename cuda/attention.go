//go:build cuda

package cuda

import (
	"fmt"

	"github.com/requant-project/requant/tensor"
)

const (
	attentionTile = 64  // TILE in kernels/attention.cuh
	flashThreads  = 128 // FLASH_THREADS in kernels/flash.cu
	flashPiece    = 8   // elements in one of its asynchronous copies
)

// attentionArgs is the twin of AttentionArgs in kernels/attention.cuh.
type attentionArgs struct {
	q, k, v, out, sinks                          array
	batch, tokens, heads, kvHeads, d, dv, window int
	scale, softCap                               float64
}

func (b *backend) Attention(at tensor.AttentionViews, spec tensor.AttentionSpec) {
	args := attentionArgs{
		out: b.array(at.Out), scale: spec.Scale, softCap: spec.SoftCap,
		batch: at.Q.Shape[0], tokens: at.Q.Shape[1], heads: at.Q.Shape[2], kvHeads: at.K.Shape[2],
		d: at.Q.Shape[3], dv: at.V.Shape[3],
	}
	if at.Sinks != nil {
		args.sinks = b.array(*at.Sinks)
	}
	args.window = args.tokens
	if spec.Window > 0 {
		args.window = min(spec.Window, args.tokens)
	}
	exactSize := max(ceilPowerOfTwo(args.dv), 256)
	k, threads := kernel{"attention", fmt.Sprintf("attention_exact_%d", exactSize)}, blockThreads
	if size, ok := flashHeadSize(args.d, args.dv); ok && spec.Precision != tensor.Exact && aligned(2, at.Out) {
		dtype := at.Q.DType
		if dtype == tensor.F32 {
			dtype = tensor.BF16 // F16 could overflow
		}
		for _, operand := range []*tensor.View{&at.Q, &at.K, &at.V} {
			if operand.DType != dtype || !aligned(flashPiece, *operand) {
				*operand = b.converted(*operand, dtype)
				defer b.Free(operand.Buffer)
			}
		}
		k, threads = kernel{"flash", fmt.Sprintf("flash_%v_%d", dtype, size)}, flashThreads
	}
	args.q, args.k, args.v = b.array(at.Q), b.array(at.K), b.array(at.V)
	launch(b, k, ceilDiv(args.tokens, attentionTile)*args.batch*args.heads, threads, &args)
}

// flashHeadSize is the size to which the tensor-core kernel pads these heads, if it can take them.
func flashHeadSize(d, dv int) (size int, ok bool) {
	size = max(ceilPowerOfTwo(max(d, dv)), 64)
	return size, size <= 128 && d%flashPiece == 0 && dv%flashPiece == 0
}
