package cpu

import "github.com/requant-project/requant/tensor"

// operations is an engine, whatever type it computes in.
type operations interface {
	fill(dst tensor.View, value float64)
	convert(dst, src tensor.View)
	unary(op tensor.UnaryOp, dst, src tensor.View)
	affine(dst, src tensor.View, scale, shift float64)
	binary(op tensor.BinaryOp, dst, a, b tensor.View)
	where(dst, cond, a, b tensor.View)
	adamW(param, grad, mean, variance tensor.View, step tensor.AdamWStep)
	reduce(op tensor.ReduceOp, dst, src tensor.View)
	scatterAdd(dst, src, index tensor.View)
	topK(dst, src tensor.View)
	matMul(dst, a, b tensor.View, p tensor.Precision)
	rmsNorm(dst, x, weight tensor.View, epsilon float64)
	swiGLU(dst, gate, up tensor.View)
	softmax(dst, x tensor.View)
	logSumExp(lse, x tensor.View)
	kl(kl, p, q, lseP, lseQ tensor.View)
	rope(dst, x, cos, sin tensor.View)
	scan(at tensor.ScanViews, spec tensor.ScanSpec)
	causalConv(dst, x, weight tensor.View, reverse bool)
	attention(at tensor.AttentionViews, spec tensor.AttentionSpec)
	attentionBackward(at, grads tensor.AttentionViews, spec tensor.AttentionSpec)
}

// on picks the narrowest engine that holds every value of the dtypes exactly.
func (b *Backend) on(dtypes ...tensor.DType) operations {
	for _, dtype := range dtypes {
		if dtype == tensor.F64 || dtype == tensor.I32 {
			return &b.double
		}
	}
	return &b.single
}

// Fill implements tensor.Elementwise.
func (b *Backend) Fill(dst tensor.View, value float64) {
	defer b.keepFault("fill", trapFaults())
	if dst.DType == tensor.F32 || float64(float32(value)) == value && dst.DType != tensor.F64 {
		b.single.fill(dst, value)
	} else {
		b.double.fill(dst, value) // so that the value is rounded once
	}
}

// Copy implements tensor.Elementwise. Floats beyond I32 saturate, and NaN becomes 0.
func (b *Backend) Copy(dst, src tensor.View) {
	defer b.keepFault("copy", trapFaults())
	b.on(dst.DType, src.DType).convert(dst, src)
}

// Unary implements tensor.Elementwise.
func (b *Backend) Unary(op tensor.UnaryOp, dst, src tensor.View) {
	defer b.keepFault("unary", trapFaults())
	b.on(src.DType).unary(op, dst, src)
}

// Affine implements tensor.Elementwise.
func (b *Backend) Affine(dst, src tensor.View, scale, shift float64) {
	defer b.keepFault("affine", trapFaults())
	b.on(src.DType).affine(dst, src, scale, shift)
}

// Binary implements tensor.Elementwise.
func (b *Backend) Binary(op tensor.BinaryOp, dst, x, y tensor.View) {
	defer b.keepFault("binary", trapFaults())
	b.on(x.DType).binary(op, dst, x, y)
}

// Where implements tensor.Elementwise.
func (b *Backend) Where(dst, cond, x, y tensor.View) {
	defer b.keepFault("where", trapFaults())
	b.on(dst.DType).where(dst, cond, x, y)
}

// AdamW implements tensor.Elementwise.
func (b *Backend) AdamW(param, grad, mean, variance tensor.View, step tensor.AdamWStep) {
	defer b.keepFault("adamw", trapFaults())
	b.on(param.DType).adamW(param, grad, mean, variance, step)
}

// Reduce implements tensor.Indexing.
func (b *Backend) Reduce(op tensor.ReduceOp, dst, src tensor.View) {
	defer b.keepFault("reduce", trapFaults())
	b.on(src.DType).reduce(op, dst, src)
}

// Gather implements tensor.Indexing.
func (b *Backend) Gather(dst, src, index tensor.View) {
	defer b.keepFault("gather", trapFaults())
	gather(b.team, dst, src, index)
}

// ScatterAdd implements tensor.Indexing.
func (b *Backend) ScatterAdd(dst, src, index tensor.View) {
	defer b.keepFault("scatter-add", trapFaults())
	b.on(dst.DType).scatterAdd(dst, src, index)
}

// TopK implements tensor.Indexing.
func (b *Backend) TopK(dst, src tensor.View) {
	defer b.keepFault("top-k", trapFaults())
	b.on(src.DType).topK(dst, src)
}

// MatMul implements tensor.Products.
func (b *Backend) MatMul(dst, x, y tensor.View, p tensor.Precision) {
	defer b.keepFault("matmul", trapFaults())
	b.on(dst.DType).matMul(dst, x, y, p)
}

// PackedMatMul implements tensor.Products.
func (b *Backend) PackedMatMul(dst, x tensor.View, w tensor.Buffer, backward bool, p tensor.Precision) {
	defer b.keepFault("packed matmul", trapFaults())
	packed := w.(*buffer).packed
	shape := packed.Shape()
	weight := tensor.View{Buffer: w, DType: packed.DType(), Shape: shape, Strides: []int{shape[1], 1}}
	if !backward {
		weight.Shape, weight.Strides = []int{shape[1], shape[0]}, []int{1, shape[1]}
	}
	b.on(dst.DType).matMul(batchOfOne(dst), batchOfOne(x), batchOfOne(weight), p)
}

func batchOfOne(v tensor.View) tensor.View {
	v.Shape, v.Strides = []int{1, v.Shape[0], v.Shape[1]}, []int{0, v.Strides[0], v.Strides[1]}
	return v
}

// Unpack implements tensor.Products.
func (b *Backend) Unpack(dst tensor.View, w tensor.Buffer, first int) {
	defer b.keepFault("unpack", trapFaults())
	packed, values := w.(*buffer).packed, elements[float32](flat(dst))
	b.team.split(count(dst), 1, func(_ *scratch, from, to int) {
		packed.Decode(values[from:to], first+from)
	})
}

// RMSNorm implements tensor.Layers.
func (b *Backend) RMSNorm(dst, x, weight tensor.View, epsilon float64) {
	defer b.keepFault("rms norm", trapFaults())
	b.on(x.DType).rmsNorm(dst, x, weight, epsilon)
}

// SwiGLU implements tensor.Layers.
func (b *Backend) SwiGLU(dst, gate, up tensor.View) {
	defer b.keepFault("swiglu", trapFaults())
	b.on(gate.DType).swiGLU(dst, gate, up)
}

// Softmax implements tensor.Layers.
func (b *Backend) Softmax(dst, x tensor.View) {
	defer b.keepFault("softmax", trapFaults())
	b.on(x.DType).softmax(dst, x)
}

// LogSumExp implements tensor.Layers.
func (b *Backend) LogSumExp(lse, x tensor.View) {
	defer b.keepFault("log-sum-exp", trapFaults())
	b.on(x.DType).logSumExp(lse, x)
}

// KL implements tensor.Layers.
func (b *Backend) KL(kl, p, q, lseP, lseQ tensor.View) {
	defer b.keepFault("kl", trapFaults())
	b.on(p.DType).kl(kl, p, q, lseP, lseQ)
}

// RoPE implements tensor.Layers.
func (b *Backend) RoPE(dst, x, cos, sin tensor.View) {
	defer b.keepFault("rope", trapFaults())
	b.on(x.DType).rope(dst, x, cos, sin)
}

// Scan implements tensor.Recurrent.
func (b *Backend) Scan(at tensor.ScanViews, spec tensor.ScanSpec) {
	defer b.keepFault("scan", trapFaults())
	b.on(at.Out.DType).scan(at, spec)
}

// CausalConv implements tensor.Recurrent.
func (b *Backend) CausalConv(dst, x, weight tensor.View, reverse bool) {
	defer b.keepFault("causal convolution", trapFaults())
	b.on(x.DType).causalConv(dst, x, weight, reverse)
}

// Attention implements tensor.Layers.
func (b *Backend) Attention(at tensor.AttentionViews, spec tensor.AttentionSpec) {
	defer b.keepFault("attention", trapFaults())
	b.on(at.Q.DType).attention(at, spec)
}

// AttentionBackward implements tensor.AttentionGradients.
func (b *Backend) AttentionBackward(at, grads tensor.AttentionViews, spec tensor.AttentionSpec) {
	defer b.keepFault("attention backward", trapFaults())
	b.on(at.Q.DType).attentionBackward(at, grads, spec)
}
