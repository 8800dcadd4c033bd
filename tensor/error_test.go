package tensor_test

import (
	"errors"
	"math"
	"reflect"
	"strings"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/tensortest"
)

func TestErrorNamesTheOpAndBothOperands(t *testing.T) {
	d := newDevice(t)
	err := attempt(d, func() { counting(d, 2, 3).Add(counting(d, 4)) })
	structured, ok := errors.AsType[*tensor.Error](err)
	if !ok || structured.Op != "Add" || !reflect.DeepEqual(structured.Shapes, [][]int{{2, 3}, {4}}) {
		t.Fatalf("got %#v", err)
	}
	if want := "tensor Add: wrong shape: want shapes that broadcast: got [2 3] and [4]"; err.Error() != want {
		t.Errorf("got %q, want %q", err, want)
	}
}

func TestMisuse(t *testing.T) {
	d, closed := newDevice(t), newDevice(t)
	x, row, heads := counting(d, 2, 3), counting(d, 3), counting(d, 1, 2, 3, 4)
	ids, packed := tensor.FromSlice(d, []int32{0, 1, 0}), d.BorrowPacked(tensortest.FakePacked(tensor.F32, 2, 3))
	freed, foreign := x.Copy(), floats(newDevice(t), 1)
	freed.Free()
	if err := closed.Close(); err != nil || !errors.Is(closed.Sync(), tensor.ErrFreed) {
		t.Fatalf("Close gave %v, then Sync %v", err, closed.Sync())
	}
	custom := func(rule tensor.Rule) func() {
		return func() {
			tensor.Apply("Custom", []*T{row.Variable()}, func(*tensor.Tape) (*T, tensor.Rule) {
				return row.Sum(), rule
			}).Backward()
		}
	}
	giving := func(grads ...*T) func() { return custom(func(*T) []*T { return grads }) }
	var plain tensor.AttentionOptions
	for _, c := range []struct {
		op     string
		kind   error
		detail string
		misuse func()
	}{
		{"MatMul", tensor.ErrShape, "[2 3] and [2 3]", func() { x.MatMul(x) }},
		{"MatMul", tensor.ErrShape, "[2 1 1] and [3 1 1]", func() { counting(d, 2, 1, 1).MatMul(counting(d, 3, 1, 1)) }},
		{"CausalConv", tensor.ErrShape, "[1 2 4] and [2 3]", func() { counting(d, 1, 2, 4).CausalConv(x) }},
		{"Mamba2Scan", tensor.ErrShape, "[1 2 3 4] and [2 3]", func() { tensor.Mamba2Scan(heads, heads, heads, x, x) }},
		{"GatedDeltaRule", tensor.ErrShape, "a divisor of heads", func() {
			tensor.GatedDeltaRule(heads, heads, counting(d, 1, 2, 4, 4), x, x)
		}},
		{"Linear", tensor.ErrShape, "[2 3] and [3]", func() { x.Linear(row) }},
		{"Linear", tensor.ErrDType, "BF16 and F32", func() { x.Cast(tensor.BF16).Linear(x) }},
		{"Mul", tensor.ErrDType, "F32 and I32", func() { x.Mul(ids) }},
		{"Div", tensor.ErrDType, "I32", func() { ids.Div(ids) }},
		{"Add", tensor.ErrDType, "Bool and Bool", func() { x.Less(x).Add(x.Less(x)) }},
		{"Where", tensor.ErrDType, "F32", func() { tensor.Where(x, x, x) }},
		{"Cast", tensor.ErrDType, "DType(99)", func() { x.Cast(99) }},
		{"Normal", tensor.ErrDType, "I32", func() { d.Normal(seeded(1), tensor.I32) }},
		{"Reshape", tensor.ErrShape, "[2 3] and [4 -1]", func() { x.Reshape(4, -1) }},
		{"Reshape", tensor.ErrShape, "-1", func() { x.Reshape(-1, -1) }},
		{"Broadcast", tensor.ErrShape, "[2 3] and [3]", func() { x.Broadcast(3) }},
		{"Permute", tensor.ErrShape, "[1 1]", func() { x.Permute(1, 1) }},
		{"Squeeze", tensor.ErrShape, "axis 1", func() { x.Squeeze(-1) }},
		{"Unsqueeze", tensor.ErrShape, "axis 3", func() { x.Unsqueeze(3) }},
		{"Narrow", tensor.ErrShape, "2:4", func() { x.Narrow(1, 2, 2) }},
		{"Slice", tensor.ErrShape, "0:3:0", func() { x.Slice(1, 0, 3, 0) }},
		{"Chunk", tensor.ErrArgument, "0 chunks", func() { x.Chunk(0, 0) }},
		{"Pad", tensor.ErrArgument, "-1", func() { x.Pad(0, -1, 0) }},
		{"Cat", tensor.ErrShape, "[2 3] and [3]", func() { tensor.Cat(0, x, row) }},
		{"Cat", tensor.ErrArgument, "no inputs", func() { tensor.Cat(0) }},
		{"Clamp", tensor.ErrArgument, "NaN", func() { x.Clamp(math.NaN(), 1) }},
		{"Mean", tensor.ErrShape, "axis 2", func() { x.Mean(2) }},
		{"Sum", tensor.ErrShape, "twice", func() { x.Sum(1, -1) }},
		{"TopK", tensor.ErrShape, "k = 4", func() { x.TopK(4) }},
		{"Gather", tensor.ErrShape, "[2 3] and [3]", func() { x.Gather(0, ids) }},
		{"IndexSelect", tensor.ErrDType, "F32", func() { x.IndexSelect(0, row) }},
		{"IndexAdd", tensor.ErrShape, "[3 3]", func() { x.IndexAdd(0, ids, x) }},
		{"RMSNorm", tensor.ErrShape, "[2 3] and [2 3]", func() { x.RMSNorm(x, 0) }},
		{"Softmax", tensor.ErrShape, "got []", func() { x.Sum().Softmax() }},
		{"CrossEntropy", tensor.ErrShape, "[2 3] and [3]", func() { x.CrossEntropy(ids) }},
		{"KL", tensor.ErrShape, "[2 3] and [3]", func() { x.KL(row) }},
		{"RoPE", tensor.ErrShape, "[1 2 3 4] and [2 3]", func() { heads.RoPE(x, x) }},
		{"RoPE", tensor.ErrGradient, "sin", func() { heads.RoPE(x, x.Variable()) }},
		{"Attention", tensor.ErrShape, "[1 2 3 4] and [1 2 2 4]", func() {
			tensor.Attention(heads, heads.Narrow(2, 0, 2), heads, plain)
		}},
		{"Attention", tensor.ErrShape, "[1 2 3 4] and [2 3]", func() { tensor.Attention(heads, heads, x, plain) }},
		{"Attention", tensor.ErrShape, "at most 512", func() {
			tensor.Attention(heads, heads, counting(d, 1, 2, 3, 513), plain)
		}},
		{"Attention", tensor.ErrArgument, "-1", func() {
			tensor.Attention(heads, heads, heads, tensor.AttentionOptions{Window: -1})
		}},
		{"Attention", tensor.ErrArgument, "soft cap of -2", func() {
			tensor.Attention(heads, heads, heads, tensor.AttentionOptions{SoftCap: -2})
		}},
		{"Attention", tensor.ErrShape, "sinks [heads]", func() {
			tensor.Attention(heads, heads, heads, tensor.AttentionOptions{Sinks: x})
		}},
		{"LinearPacked", tensor.ErrShape, "[1 2 3 4] and [2 3]", func() { heads.LinearPacked(packed) }},
		{"LinearPacked", tensor.ErrArgument, "nil", func() { x.LinearPacked(nil) }},
		{"LinearPackedScaled", tensor.ErrGradient, "scale", func() {
			x.LinearPackedScaled(packed, floats(d, 1, 2).Variable())
		}},
		{"LinearPackedScaled", tensor.ErrShape, "[2 3] and [3]", func() { x.LinearPackedScaled(packed, row) }},
		{"Unpack", tensor.ErrShape, "2 rows from row 1", func() { packed.Unpack(1, 2) }},
		{"FromSlice", tensor.ErrShape, "1 elements", func() { tensor.FromSlice(d, []bool{true}, 2) }},
		{"Borrow", tensor.ErrShape, "3 bytes of BF16", func() { d.Borrow(make([]byte, 3), tensor.BF16, 2) }},
		{"Zeros", tensor.ErrShape, "[2 0]", func() { d.Zeros(tensor.F32, 2, 0) }},
		{"Zeros", tensor.ErrShape, "addressable", func() { d.Zeros(tensor.F32, 1<<32, 1<<32) }},
		{"Zeros", tensor.ErrFreed, "closed", func() { closed.Zeros(tensor.F32) }},
		{"Exp", tensor.ErrFreed, "F32[2 3]", func() { freed.Exp() }},
		{"Sub", tensor.ErrArgument, "different devices", func() { x.Sub(foreign) }},
		{"Float32s", tensor.ErrArgument, "nil", func() { x.Variable().Grad().Float32s() }},
		{"Variable", tensor.ErrDType, "I32", func() { ids.Variable() }},
		{"Grad", tensor.ErrGradient, "not a variable", func() { x.Variable().Exp().Grad() }},
		{"Backward", tensor.ErrShape, "one element", func() { x.Variable().Backward() }},
		{"Backward", tensor.ErrShape, "[2 3] and [3]", func() { x.Variable().BackwardWith(row) }},
		{"Backward", tensor.ErrGradient, "not computed from a variable", func() { x.Sum().Backward() }},
		{"Backward", tensor.ErrGradient, "freed the tape of Exp", func() {
			shared := x.Variable().Exp()
			shared.Sum().Backward()
			shared.Mean().Backward()
		}},
		{"Custom", tensor.ErrGradient, "no backward rule", custom(nil)},
		{"Custom backward", tensor.ErrGradient, "0 gradients for 1 inputs", giving()},
		{"Custom backward", tensor.ErrGradient, "no gradient for input 0", giving(nil)},
		{"Custom backward", tensor.ErrShape, "[2 3] and [3]", giving(x)},
		{"Custom backward", tensor.ErrDType, "I32 and F32", giving(ids)},
		{"NewAdamW", tensor.ErrGradient, "not a variable", func() { tensor.NewAdamW(x) }},
		{"NewAdamW", tensor.ErrArgument, "twice", func() {
			v := x.Variable()
			tensor.NewAdamW(v, v)
		}},
		{"AdamW", tensor.ErrArgument, "betas", (&tensor.AdamW{Beta2: 1}).Step},
	} {
		buffers := d.LiveBuffers()
		err := attempt(d, c.misuse)
		if !errors.Is(err, c.kind) || !strings.HasPrefix(err.Error(), "tensor "+c.op+": ") ||
			!strings.Contains(err.Error(), c.detail) {
			t.Errorf("got %v, want %q from %s with %q", err, c.kind, c.op, c.detail)
		}
		expectBuffers(t, "after misuse of "+c.op, d, buffers)
	}
}
