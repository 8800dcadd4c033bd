package tensortest

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/requant-project/requant/tensor"
)

// workload makes its operands and returns one repetition, with the flops or bytes that it stands for.
type workload func(d *tensor.Device) (repeat func(), amount int)

// Benchmark measures products, attention and scans in GFLOP/s, and AdamW in GB/s beside a plain
// copy, which stands for the memory's bandwidth. Packed products run on the given weights.
// Operands are sized for a CPU when scale is 1; a GPU needs 4 or so to be kept busy.
func Benchmark(b *testing.B, open Open, scale int, packed ...tensor.Packed) {
	run := func(name, unit string, precision tensor.Precision, load workload) {
		b.Run(name, func(b *testing.B) { measure(b, open, unit, precision, load) })
	}
	tokens, width := 512*scale, 2048*scale
	for _, precision := range precisions {
		flops := func(name string, load workload) {
			run(name+"/"+precisionNames[precision], "GFLOP/s", precision, load)
		}
		pairs := [][2]tensor.DType{{tensor.F32, tensor.F32}, {tensor.F32, tensor.BF16}, {tensor.BF16, tensor.BF16}}
		for _, dtypes := range pairs {
			flops(fmt.Sprintf("MatMul/%vx%v", dtypes[0], dtypes[1]), func(d *tensor.Device) (func(), int) {
				x, weight := noise(d, dtypes[0], tokens, width), noise(d, dtypes[1], width, width)
				return func() { x.Linear(weight) }, 2 * tokens * width * width
			})
		}
		for _, w := range packed {
			flops(fmt.Sprintf("PackedMatMul/%T", w), func(d *tensor.Device) (func(), int) {
				x, weight := noise(d, tensor.F32, tokens, w.Shape()[1]), d.BorrowPacked(w)
				return func() { x.LinearPacked(weight) }, 2 * tokens * count(w.Shape())
			})
		}
		flops("Attention", attentionLoad(tokens, false))
		flops("AttentionAndBackward", attentionLoad(tokens, true))
	}
	for _, scan := range []string{"GatedDeltaRule", "Mamba2Scan"} {
		run(scan, "GFLOP/s", tensor.Exact, scanLoad(tokens, scan == "GatedDeltaRule", false))
		run(scan+"AndBackward", "GFLOP/s", tensor.Exact, scanLoad(tokens, scan == "GatedDeltaRule", true))
	}

	elements := 1 << 25 * scale
	run("Copy", "GB/s", tensor.Exact, func(d *tensor.Device) (func(), int) {
		x := noise(d, tensor.F32, elements/width, width)
		return func() { x.Copy() }, 2 * 4 * elements
	})
	run("AdamW", "GB/s", tensor.Exact, func(d *tensor.Device) (func(), int) {
		weight := noise(d, tensor.F32, elements/width, width).Variable()
		weight.BackwardWith(noise(d, tensor.F32, elements/width, width))
		// A step reads the parameter, gradient and two moments, and writes all but the gradient.
		return tensor.NewAdamW(weight).Step, 7 * 4 * elements
	})
}

// attentionLoad counts only the causal half: two products forward and five more backward.
func attentionLoad(tokens int, backward bool) workload {
	const heads, kvHeads, width = 32, 8, 64
	return func(d *tensor.Device) (func(), int) {
		query := noise(d, tensor.F32, 1, tokens, heads, width)
		key, value := noise(d, tensor.F32, 1, tokens, kvHeads, width), noise(d, tensor.F32, 1, tokens, kvHeads, width)
		product := heads * tokens * (tokens + 1) * width
		if !backward {
			return func() { tensor.Attention(query, key, value, tensor.AttentionOptions{}) }, 2 * product
		}
		return func() {
			out := tensor.Attention(query.Variable(), key.Variable(), value.Variable(), tensor.AttentionOptions{})
			out.BackwardWith(query)
		}, 7 * product
	}
}

// noise repeats one random slice along the first axis, since drawing it all would outlast the benchmark.
func noise(d *tensor.Device, dtype tensor.DType, shape ...int) *T {
	return d.Normal(rand.New(rand.NewPCG(7, 8)), dtype, shape[1:]...).Broadcast(shape...).Copy()
}

func measure(b *testing.B, open Open, unit string, precision tensor.Precision, load workload) {
	d := tensor.NewDevice(open(b))
	defer func() { succeed(b, d.Close()) }()
	d.SetPrecision(precision)
	repeat, amount := load(d)
	once := func() error {
		repeat()
		return d.Sync()
	}
	succeed(b, d.Scope(once))
	for b.Loop() {
		succeed(b, d.Scope(once))
	}
	b.ReportMetric(float64(amount)*float64(b.N)/b.Elapsed().Seconds()/1e9, unit)
}
