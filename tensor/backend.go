package tensor

// Backend supplies a Device with memory and kernels, and nothing else: shapes are
// checked, outputs allocated and gradients derived above it.
//
// Unless a method says otherwise, its views are contiguous, its float views share
// one dtype, dst overlaps no input, and no view is empty. Kernels compute in F32
// (in F64 for F64 views) and round once into dst. They give the same bits on every
// run, whatever the thread count. They may run asynchronously but in order; a fault
// is kept and returned by the next Read or Sync. One goroutine calls at a time.
type Backend interface {
	Memory
	Elementwise
	Indexing
	Products
	Layers
	Recurrent
	Rounding

	// Name says what the work runs on, for plans and reports: "cpu (AVX-512, 8 cores)".
	Name() string
	// Supports reports whether kernels exist for a dtype.
	Supports(DType) bool
	// Sync waits for queued work and returns the first fault, if any.
	Sync() error
	// Close releases everything the back end holds.
	Close() error
}

// Buffer is a back end's handle on a piece of its memory.
type Buffer any

// View lays a shape over a buffer. Offset and Strides count elements; a stride of
// zero repeats an element, and none is negative. A scalar has no axes.
type View struct {
	Buffer  Buffer
	DType   DType
	Offset  int
	Shape   []int
	Strides []int
}

// MaxRank is the most axes that a view has.
const MaxRank = 6

// Packed is a frozen weight that stays in its stored bits, such as NF4 or FP8.
// It is safe for concurrent use.
type Packed interface {
	// Shape is [outputs, inputs] for a linear layer's weight.
	Shape() []int
	// DType is the type that decoded values are rounded to: F32, BF16 or F16.
	DType() DType
	// Decode fills dst with the row-major elements from first on, already rounded to DType.
	Decode(dst []float32, first int)
}

// Memory moves bytes to and from a back end.
type Memory interface {
	// Alloc returns size bytes of undefined content.
	Alloc(size int) (Buffer, error)
	// Borrow returns a read-only buffer of host's bytes, which may be unaligned and must
	// stay valid until Free. The CPU reads them in place; a GPU uploads them in the
	// background, and only the kernels that use the buffer wait for that.
	Borrow(host []byte) (Buffer, error)
	// BorrowPacked is Borrow for a packed weight. Only PackedMatMul and Unpack take the buffer.
	BorrowPacked(w Packed) (Buffer, error)
	// Free releases a buffer once queued work is done with it. On return the back end
	// no longer reads a borrowed buffer's host memory.
	Free(Buffer)
	// Write copies src to dst. It has finished with src on return.
	Write(dst View, src []byte)
	// Read waits for src and copies it to dst.
	Read(dst []byte, src View) error
	// CopyFromPeer copies src to dst, bit for bit. src is in allocated memory of this back end or of another of its
	// kind, which has finished writing it, and keeps it until this one's next Sync.
	CopyFromPeer(dst, src View)
	// Capacity is the size in bytes of the back end's own memory, or 0 if it uses the host's.
	Capacity() int64
}

// UnaryOp names a function of one float.
type UnaryOp uint8

// The unary functions. GELU is the exact one, by Erf.
const (
	OpNeg UnaryOp = iota
	OpAbs
	OpSign
	OpExp
	OpLog
	OpSqrt
	OpTanh
	OpSigmoid
	OpSiLU
	OpGELU
	OpReLU
	OpSin
	OpCos
	OpErf
	OpSoftplus
	OpRound // half to even
)

// BinaryOp names a function of two floats or two I32s.
type BinaryOp uint8

// The binary functions. Min and max pass NaN on. Comparisons write Bool.
// I32 has neither OpDiv nor the activations.
const (
	OpAdd BinaryOp = iota
	OpSub
	OpMul
	OpDiv
	OpMin
	OpMax
	OpSiLUSlope  // a times the slope of SiLU at b, in one pass where its parts would take four
	OpGeGLU      // a times GELU of b, in its tanh form
	OpGeGLUSlope // a times the slope of that GELU at b
	OpEqual
	OpLess
	OpLessEqual
)

// ReduceOp names a reduction of floats.
type ReduceOp uint8

// The reductions. NaN wins over any number. The arg forms write the I32 index of the first winner.
const (
	ReduceSum ReduceOp = iota
	ReduceMin
	ReduceMax
	ReduceArgMin
	ReduceArgMax
)

// Elementwise kernels take views of one shape with any strides, dst included,
// and dst may be the very view that an input is.
type Elementwise interface {
	Fill(dst View, value float64)
	// Copy converts between any two dtypes: floats round to nearest even, and truncate to I32.
	Copy(dst, src View)
	Unary(op UnaryOp, dst, src View)
	// Affine writes src*scale + shift, for floats.
	Affine(dst, src View, scale, shift float64)
	Binary(op BinaryOp, dst, a, b View)
	// Where takes a where the Bool cond holds and b elsewhere.
	Where(dst, cond, a, b View)
	// AdamW updates a contiguous float parameter and its moments in place, in one pass.
	// The moments are F32, or F64 for an F64 parameter; grad has the parameter's dtype.
	AdamW(param, grad, mean, variance View, step AdamWStep)
}

// AdamWStep is one step's coefficients, with the bias corrections worked out:
//
//	mean = Beta1*mean + (1-Beta1)*grad
//	variance = Beta2*variance + (1-Beta2)*grad*grad
//	param = param*Decay - StepSize*mean/(sqrt(variance)/RootCorrection + Epsilon)
type AdamWStep struct {
	Beta1, Beta2, Epsilon, Decay, StepSize, RootCorrection float64
}

// Indexing kernels work along the middle axis of [outer, n, inner] views.
// Indices are I32; one out of range is a fault, never a stray access.
type Indexing interface {
	// Reduce writes dst [outer, 1, inner].
	Reduce(op ReduceOp, dst, src View)
	// Gather sets dst[o,j,i] = src[o,index[o,j,i],i], for any dtype. index has dst's
	// shape and any strides: zero strides on the outer and inner axes select whole rows.
	Gather(dst, src, index View)
	// ScatterAdd adds src[o,j,i] to dst[o,index[o,j,i],i] in the order of j.
	// index has src's shape and any strides.
	ScatterAdd(dst, src, index View)
	// TopK writes to dst [rows, k] the indices of the k largest of each row of
	// src [rows, n], largest first, NaN above all, and the lower index first among equals.
	TopK(dst, src View)
}

// Precision says how much a product may round its operands.
type Precision uint8

const (
	// Exact multiplies in true F32 (or F64): no BF16, F16 or TF32 products.
	Exact Precision = iota
	// Fast may round the left operand to the right operand's precision, and attention's operands
	// to 16 bits, to use faster instructions. It never narrows a range to F16's, nor rounds the right
	// operand of a matrix product, so a weight is always judged as it is stored.
	// The products that make gradients are Mixed.
	Fast
	// Mixed is Fast, and may also round both operands of a product to BF16, as mixed-precision training does.
	Mixed
)

// ofGradients is the precision of the products in a backward rule.
func (p Precision) ofGradients() Precision {
	if p == Exact {
		return Exact
	}
	return Mixed
}

// Products are the matrix multiplications. Sums are kept in F32 or better.
type Products interface {
	// MatMul writes dst [batch, m, n] = a [batch, m, k] x b [batch, k, n]. a and b have
	// any strides. dst has a's dtype; b has that too or, when a is F32, BF16 or F16.
	MatMul(dst, a, b View, p Precision)
	// PackedMatMul writes dst [m, outputs] = x [m, inputs] x Wᵀ or, when backward,
	// dst [m, inputs] = x [m, outputs] x W. dst has x's dtype, which is any float.
	PackedMatMul(dst, x View, w Buffer, backward bool, p Precision)
	// Unpack decodes dst's count of row-major elements, from first on, into the F32 dst.
	Unpack(dst View, w Buffer, first int)
}

// AttentionSpec describes causal attention in which each position sees itself and those before it.
type AttentionSpec struct {
	// Scale multiplies the scores before the softmax.
	Scale float64
	// Window, if positive, limits query i to keys j with i-Window < j <= i.
	Window int
	// SoftCap, if positive, turns each scaled score s into SoftCap * tanh(s / SoftCap).
	SoftCap   float64
	Precision Precision
}

// AttentionViews are attention's operands, or their gradients. Q is [batch, tokens, heads, d],
// K [batch, tokens, kvHeads, d], V [batch, tokens, kvHeads, dv] and Out [batch, tokens, heads, dv].
// Query head h reads key and value head h / (heads/kvHeads). d and dv are at most MaxHeadDim.
type AttentionViews struct {
	Q, K, V, Out View
	// Sinks, unless nil, is [heads]: one more logit in each softmax of a head. It is F32, or F64 for F64 operands.
	Sinks *View
}

// MaxHeadDim is the widest attention head.
const MaxHeadDim = 512

// Layers are the fused kernels of a transformer. Row kernels take [rows, n] views.
// A statistic (lse, kl) is F32, or F64 for F64 inputs.
type Layers interface {
	// RMSNorm writes x / sqrt(mean(x²) + epsilon) * weight, where weight is [n].
	RMSNorm(dst, x, weight View, epsilon float64)
	// SwiGLU writes silu(gate) * up.
	SwiGLU(dst, gate, up View)
	Softmax(dst, x View)
	// LogSumExp writes lse [rows].
	LogSumExp(lse, x View)
	// KL writes kl [rows], the divergence KL(softmax(p) || softmax(q)) in nats, given the
	// rows' log-sum-exps. Equal rows give exactly zero.
	KL(kl, p, q, lseP, lseQ View)
	// RoPE rotates x [batch, tokens, heads, d] by cos and sin [tokens, d/2], pairing
	// element i with i + d/2: (a, b) becomes (a*cos - b*sin, b*cos + a*sin).
	RoPE(dst, x, cos, sin View)
	// Attention writes at.Out. It never holds the full score matrix.
	Attention(at AttentionViews, spec AttentionSpec)
}

// ScanViews are a scan's operands, in F32 or F64. Out is [batch, tokens, heads, dv]. The others have any strides:
// Q and K are [batch, tokens, keyHeads, d], V [batch, tokens, valueHeads, dv], and Decay and Rate
// [batch, tokens, heads]. Where an operand has fewer heads than Out, consecutive heads share one.
// d is at most MaxScanDim, and no decay exceeds 1.
type ScanViews struct {
	Q, K, V, Decay, Rate, Out View
}

// MaxScanDim is the widest head of a scan.
const MaxScanDim = 256

// ScanSpec varies a scan.
type ScanSpec struct {
	// Delta subtracts Sᵀk from v before it is written.
	Delta bool
	// Exclusive reads the output before the token is written, and after its decay.
	Exclusive bool
	// Reverse goes from the last token to the first.
	Reverse bool
}

// Recurrent are the kernels of layers that carry a state from token to token.
type Recurrent interface {
	// Scan gives each head a state S [d, dv] of zeros. For each token in turn it sets
	// S = decay*S, then S = S + k ⊗ rate*v, and writes Sᵀq. Its products are always exact.
	Scan(at ScanViews, spec ScanSpec)
	// CausalConv writes dst[b,t,c], the sum over j of weight[taps-1-j,c] * x[b,t-j,c], or of x[b,t+j,c] in reverse.
	// x [batch, tokens, channels] has any strides, and is zero beyond its ends.
	CausalConv(dst, x, weight View, reverse bool)
}

// AttentionGradients is a kernel that a back end may add. Without it, attention's backward pass is composed of the
// others.
type AttentionGradients interface {
	// AttentionBackward writes grads.Q, grads.K, grads.V and any grads.Sinks, given grads.Out. at.Out is not set.
	AttentionBackward(at, grads AttentionViews, spec AttentionSpec)
}

// ScalarOperands is a kernel that a back end may add. Without it, a scalar operand is first made a tensor, which costs
// a GPU another launch.
type ScalarOperands interface {
	// BinaryScalar is Binary for an F32 left, and one value in place of right.
	BinaryScalar(op BinaryOp, dst, left View, right float32)
}
