// Package tensortest is the one test and benchmark suite that every tensor back end runs.
//
// It has two layers. Each Backend method is called directly and compared with plain Go
// loops, inside buffers whose margins must come back untouched. Then each op of the
// library, and its gradients, are compared with the CPU in F64, where a fused op is
// replaced by its composed twin. Sizes cross tile edges but stay small, so that the
// suite also runs where GPU threads are emulated.
package tensortest

import (
	"testing"

	"github.com/requant-project/requant/tensor"
)

// Open returns a fresh back end, which the suite closes.
type Open = func(testing.TB) tensor.Backend

var (
	floatTypes = []tensor.DType{tensor.F32, tensor.BF16, tensor.F16, tensor.F64}
	allTypes   = []tensor.DType{tensor.F32, tensor.BF16, tensor.F16, tensor.F64, tensor.I32, tensor.Bool}

	precisionNames = [...]string{tensor.Exact: "Exact", tensor.Fast: "Fast", tensor.Mixed: "Mixed"}
	precisions     = []tensor.Precision{tensor.Exact, tensor.Fast, tensor.Mixed}
)

// Run tests a back end. Its packed kernels are tried on the given weights, each [outputs, inputs].
func Run(t *testing.T, open Open, packed ...tensor.Packed) {
	kernels := []struct {
		name   string
		dtypes []tensor.DType
		test   func(*rig, tensor.DType)
	}{
		{"Memory", allTypes, testMemory},
		{"Fill", allTypes, testFill},
		{"Copy", allTypes, testCopy},
		{"Unary", floatTypes, testUnary},
		{"Affine", floatTypes, testAffine},
		{"Binary", allTypes[:5], testBinary},
		{"Where", allTypes, testWhere},
		{"AdamW", floatTypes, testAdamW},
		{"Reduce", floatTypes, testReduce},
		{"Gather", allTypes, testGather},
		{"ScatterAdd", floatTypes, testScatterAdd},
		{"TopK", floatTypes, testTopK},
		{"MatMul", floatTypes, testMatMul},
		{"Packed", floatTypes, func(r *rig, dtype tensor.DType) { testPacked(r, dtype, packed) }},
		{"Rows", floatTypes, testRows},
		{"TinyDivergence", floatTypes[:1], testTinyDivergence},
		{"RoPE", floatTypes, testRoPE},
		{"Attention", floatTypes, testAttention},
		{"Scan", []tensor.DType{tensor.F32, tensor.F64}, testScan},
		{"CausalConv", floatTypes, testCausalConv},
		{"Rounding", floatTypes[:1], testRounding},
	}
	for _, kernel := range kernels {
		t.Run(kernel.name, func(t *testing.T) {
			backend := open(t)
			defer func() { succeed(t, backend.Close()) }()
			forEachType(t, backend, kernel.dtypes, func(t *testing.T, dtype tensor.DType) {
				r := newRig(t, backend)
				defer r.free()
				kernel.test(r, dtype)
			})
		})
	}
	t.Run("Ops", func(t *testing.T) { testOps(t, open, packed) })
	t.Run("IndexFault", func(t *testing.T) { testIndexFault(t, open) })
}

// forEachType skips F64 where it is missing. A back end must have every other dtype.
func forEachType(t *testing.T, backend tensor.Backend, dtypes []tensor.DType, test func(*testing.T, tensor.DType)) {
	for _, dtype := range dtypes {
		if backend.Supports(dtype) {
			t.Run(dtype.String(), func(t *testing.T) { test(t, dtype) })
		} else if dtype != tensor.F64 {
			t.Errorf("%s does not support %v", backend.Name(), dtype)
		}
	}
}

func succeed(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
