//go:build cuda

package cuda

import "github.com/requant-project/requant/tensor"

// scanColumnLanes is COLUMN_LANES in kernels/scan.cu.
const scanColumnLanes = 8

// sequences is the twin of Sequences in kernels/scan.cu.
type sequences struct {
	array   array
	strides [4]int
	group   int
}

// scanArgs is the twin of ScanArgs in kernels/scan.cu.
type scanArgs struct {
	q, k, v, decay, rate, out                         sequences
	batch, tokens, heads, d, dv, isDelta, isExclusive int
}

// convolutionArgs is the twin of ConvolutionArgs in kernels/scan.cu.
type convolutionArgs struct {
	x, out                        sequences
	weight                        array
	batch, tokens, channels, taps int
}

// sequences describes a view [batch, tokens, a divisor of heads, ...], with its tokens in either order.
func (b *backend) sequences(v tensor.View, heads int, reverse bool) sequences {
	operand := sequences{group: heads / v.Shape[2]}
	copy(operand.strides[:], v.Strides)
	if reverse {
		v = narrowed(v, 1, v.Shape[1]-1, 1)
		operand.strides[1] = -v.Strides[1]
	}
	operand.array = b.array(v)
	return operand
}

func (b *backend) Scan(at tensor.ScanViews, spec tensor.ScanSpec) {
	heads := at.Out.Shape[2]
	operand := func(v tensor.View) sequences { return b.sequences(v, heads, spec.Reverse) }
	args := scanArgs{
		q: operand(at.Q), k: operand(at.K), v: operand(at.V),
		decay: operand(at.Decay), rate: operand(at.Rate), out: operand(at.Out),
		batch: at.Out.Shape[0], tokens: at.Out.Shape[1], heads: heads, d: at.K.Shape[3], dv: at.Out.Shape[3],
	}
	if spec.Delta {
		args.isDelta = 1
	}
	if spec.Exclusive {
		args.isExclusive = 1
	}
	lanes := args.dv * scanColumnLanes
	threads, paddedKey := teamFor(lanes), max(ceilPowerOfTwo(args.d), 128)
	launch(b, kernel{"scan", "scan"}.wide(paddedKey), args.batch*heads*ceilDiv(lanes, threads), threads, &args)
}

func (b *backend) CausalConv(dst, x, weight tensor.View, reverse bool) {
	channels := x.Shape[2]
	launchItems(b, kernel{"scan", "causal_conv"}, elements(x.Shape), &convolutionArgs{
		x: b.sequences(x, channels, reverse), out: b.sequences(dst, channels, reverse), weight: b.array(weight),
		batch: x.Shape[0], tokens: x.Shape[1], channels: channels, taps: weight.Shape[0],
	})
}
