package cpu

import (
	"fmt"
	"testing"
	"time"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// The benchmarks use GOMAXPROCS threads (see -cpu) at the level that REQUANT_SIMD allows.
// BenchmarkPeak in internal/kernel gives the ceiling for the products.

// rate reports billions of units a second, on average and in the fastest call.
func rate(b *testing.B, name, unit string, prepare func(r *rig) (units int, call func())) {
	b.Run(name, func(b *testing.B) {
		r := newRig(b, Options{Level: simd.Best})
		units, call := prepare(r)
		call()
		fastest := time.Hour
		b.ResetTimer()
		for range b.N {
			start := time.Now()
			call()
			fastest = min(fastest, time.Since(start))
		}
		b.StopTimer()
		if err := r.Sync(); err != nil {
			b.Fatal(err)
		}
		b.ReportMetric(float64(units*b.N)/float64(b.Elapsed()), unit)
		b.ReportMetric(float64(units)/float64(fastest), "best-"+unit)
	})
}

// BenchmarkLinear takes turns among enough weights to keep them out of the caches, as in a model.
func BenchmarkLinear(b *testing.B) {
	const coldBytes = 128 << 20
	for _, kind := range []string{"forward", "backward", "exact", "packed", "packed-backward"} {
		for _, shape := range [][3]int{
			{2048, 4096, 4096}, {1, 2048, 8192}, {128, 2048, 8192}, {128, 8192, 2048}, {256, 2048, 2048},
			{512, 576, 1536}, {512, 1536, 576}, {512, 2048, 8192}, {512, 576, 49152}, {4096, 576, 576}, {4096, 8192, 2048},
		} {
			m, k, n := shape[0], shape[1], shape[2]
			rate(b, fmt.Sprintf("%s/%dx%dx%d", kind, m, k, n), "GFLOP/s", func(r *rig) (int, func()) {
				copies, turn := ceilDiv(coldBytes, 2*k*n), 0
				x, dst, weights := r.normal(tensor.F32, 1, m, k), r.empty(tensor.F32, 1, m, n), r.normal(tensor.BF16, copies, k*n)
				return 2 * m * k * n, func() {
					turn++
					forward, backward := contiguous(weights.Buffer, tensor.BF16, 1, n, k), contiguous(weights.Buffer, tensor.BF16,
						1, k, n)
					forward.Offset, backward.Offset = turn%copies*k*n, turn%copies*k*n
					switch kind {
					case "forward":
						r.MatMul(dst, x, swapped(forward), tensor.Fast)
					case "backward":
						r.MatMul(dst, x, backward, tensor.Fast)
					case "exact":
						r.MatMul(dst, x, swapped(forward), tensor.Exact)
					case "packed":
						r.PackedMatMul(only(dst), only(x), packed(forward), false, tensor.Fast)
					default:
						r.PackedMatMul(only(dst), only(x), packed(backward), true, tensor.Fast)
					}
				}
			})
		}
	}
}

func BenchmarkProductF32(b *testing.B) {
	for _, shape := range [][4]int{{1, 2048, 2048, 2048}, {1, 2048, 128, 2048}, {128, 128, 64, 128}, {128, 128, 128, 64},
		{512, 32, 32, 32}} {
		batch, m, k, n := shape[0], shape[1], shape[2], shape[3]
		rate(b, fmt.Sprintf("%dx%dx%dx%d", batch, m, k, n), "GFLOP/s", func(r *rig) (int, func()) {
			x, y, dst := r.normal(tensor.F32, batch, m, k), r.normal(tensor.F32, batch, k, n), r.empty(tensor.F32, batch, m, n)
			return 2 * batch * m * k * n, func() { r.MatMul(dst, x, y, tensor.Exact) }
		})
	}
	// The rate counts the whole matrix, although only half of it is computed.
	rate(b, "gram/4096x2048", "GFLOP/s", func(r *rig) (int, func()) {
		x, dst := r.normal(tensor.F32, 1, 4096, 2048), r.empty(tensor.F32, 1, 2048, 2048)
		return 2 * 4096 * 2048 * 2048, func() { r.MatMul(dst, swapped(x), x, tensor.Exact) }
	})
}

func BenchmarkAttention(b *testing.B) {
	for precision, name := range []string{tensor.Exact: "exact", tensor.Fast: "fast"} {
		for _, shape := range [][2]int{{512, 64}, {2048, 128}} {
			tokens, d := shape[0], shape[1]
			rate(b, fmt.Sprintf("%s/%dx%d", name, tokens, d), "GFLOP/s", func(r *rig) (int, func()) {
				at := r.attentionViews(tensor.F32, 1, tokens, 32, 8, d, d)
				spec := tensor.AttentionSpec{Scale: 0.1, Precision: tensor.Precision(precision)}
				return 2 * 32 * tokens * tokens * d, func() { r.Attention(at, spec) }
			})
		}
	}
}

func BenchmarkRows(b *testing.B) {
	const rows, n, f32 = 512, 2048, tensor.F32
	type views struct{ dst, x, y, row, column, lse tensor.View }
	shaped := func(v tensor.View, shape ...int) tensor.View { return contiguous(v.Buffer, v.DType, shape...) }
	for _, c := range []struct {
		name string
		call func(r *rig, v views)
	}{
		{"add", func(r *rig, v views) { r.Binary(tensor.OpAdd, v.dst, v.x, v.y) }},
		{"scale-groups", func(r *rig, v views) {
			scales := shaped(v.y, rows*n/128, 128)
			scales.Strides = []int{1, 0}
			r.Binary(tensor.OpMul, shaped(v.dst, scales.Shape...), shaped(v.x, scales.Shape...), scales)
		}},
		{"exp", func(r *rig, v views) { r.Unary(tensor.OpExp, v.dst, v.x) }},
		{"transpose", func(r *rig, v views) { r.Copy(shaped(v.dst, n, rows), swapped(v.x)) }},
		{"column-sum", func(r *rig, v views) { r.Reduce(tensor.ReduceSum, shaped(v.dst, 1, 1, n), shaped(v.x, 1, rows, n)) }},
		{"group-max", func(r *rig, v views) {
			r.Reduce(tensor.ReduceMax, shaped(v.dst, rows*n/128, 1, 1), shaped(v.x, rows*n/128, 128, 1))
		}},
		{"rms-norm", func(r *rig, v views) { r.RMSNorm(v.dst, v.x, v.row, 1e-5) }},
		{"swiglu", func(r *rig, v views) { r.SwiGLU(v.dst, v.x, v.y) }},
		{"rope", func(r *rig, v views) {
			r.RoPE(shaped(v.dst, 1, rows, 32, 64), shaped(v.x, 1, rows, 32, 64), shaped(v.y, rows, 32), shaped(v.y, rows, 32))
		}},
		{"softmax", func(r *rig, v views) { r.Softmax(v.dst, v.x) }},
		{"log-sum-exp", func(r *rig, v views) { r.LogSumExp(v.column, v.x) }},
		{"kl", func(r *rig, v views) { r.KL(v.column, v.x, v.y, v.lse, v.lse) }},
	} {
		rate(b, c.name, "Gelements/s", func(r *rig) (int, func()) {
			v := views{
				r.empty(f32, rows, n), r.normal(f32, rows, n), r.normal(f32, rows, n),
				r.normal(f32, n), r.empty(f32, rows), r.integers(f32, 8, 9, rows),
			}
			return rows * n, func() { c.call(r, v) }
		})
	}
}

func BenchmarkSmallOperation(b *testing.B) {
	r := newRig(b, Options{Level: simd.Best})
	x := r.normal(tensor.F32, 4, 16)
	for b.Loop() {
		r.Binary(tensor.OpMax, x, x, x)
	}
}
