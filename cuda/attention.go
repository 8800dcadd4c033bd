//go:build cuda

package cuda

import (
	"fmt"

	"gorgonia.org/cu"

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

// attentionBackwardArgs is the twin of BackwardArgs in kernels/attention_backward.cu.
type attentionBackwardArgs struct {
	forward              attentionArgs
	dq, dk, dv           array
	softmaxes, sinkTerms cu.DevicePtr
}

func (b *backend) attentionArgs(at tensor.AttentionViews, spec tensor.AttentionSpec) attentionArgs {
	args := attentionArgs{
		q: b.array(at.Q), k: b.array(at.K), v: b.array(at.V), out: b.array(at.Out),
		batch: at.Q.Shape[0], tokens: at.Q.Shape[1], heads: at.Q.Shape[2], kvHeads: at.K.Shape[2],
		d: at.Q.Shape[3], dv: at.V.Shape[3], scale: spec.Scale, softCap: spec.SoftCap,
	}
	if at.Sinks != nil {
		args.sinks = b.array(*at.Sinks)
	}
	args.window = args.tokens
	if spec.Window > 0 {
		args.window = min(spec.Window, args.tokens)
	}
	return args
}

func (a attentionArgs) queryTiles() int { return ceilDiv(a.tokens, attentionTile) * a.batch * a.heads }

// exactKernel names the version of an F32 kernel that has registers for heads of a size.
func exactKernel(file, name string, size int) kernel {
	return kernel{file, fmt.Sprintf("%s_%d", name, max(ceilPowerOfTwo(size), 256))}
}

func (b *backend) Attention(at tensor.AttentionViews, spec tensor.AttentionSpec) {
	k, threads := exactKernel("attention", "attention_exact", at.V.Shape[3]), blockThreads
	size, fitsFlash := flashHeadSize(at.Q.Shape[3], at.V.Shape[3])
	if fitsFlash && spec.Precision != tensor.Exact && aligned(2, at.Out) {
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
	args := b.attentionArgs(at, spec)
	launch(b, k, args.queryTiles(), threads, &args)
}

// flashHeadSize is the size to which the tensor-core kernel pads these keys, if it can take them and the values.
func flashHeadSize(d, dv int) (size int, ok bool) {
	const step, widestKey, widestValue = 64, 192, 128
	return ceilDiv(max(d, dv), step) * step, d <= widestKey && dv <= widestValue && (d|dv)%flashPiece == 0
}

// AttentionBackward implements tensor.AttentionGradients.
func (b *backend) AttentionBackward(at, grads tensor.AttentionViews, spec tensor.AttentionSpec) {
	const floatsPerSoftmax, gradients = 3, 3
	at.Out = grads.Out
	forward := b.attentionArgs(at, spec)
	softmaxes := b.scratch(tensor.F32, forward.batch*forward.tokens, forward.heads, floatsPerSoftmax)
	defer b.Free(softmaxes.Buffer)
	args := attentionBackwardArgs{
		forward: forward, dq: b.array(grads.Q), dk: b.array(grads.K), dv: b.array(grads.V), softmaxes: b.start(softmaxes),
	}
	if grads.Sinks != nil {
		terms := b.scratch(tensor.F32, 1, forward.batch*forward.tokens, forward.heads)
		defer b.Free(terms.Buffer)
		defer b.Reduce(tensor.ReduceSum, reshaped(*grads.Sinks, 1, 1, forward.heads), terms)
		args.sinkTerms = b.start(terms)
	}
	const file = "attention_backward"
	launch(b, kernel{file, "attention_softmaxes"}, forward.queryTiles(), blockThreads, &args)
	launch(b, exactKernel(file, file, max(forward.d, forward.dv)), gradients*forward.queryTiles(), blockThreads, &args)
}
