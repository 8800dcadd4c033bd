package quant

import (
	"maps"
	"slices"
	"testing"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// tileJobs returns the work that a conversion does on a tile of count elements.
func tileJobs(k Kernels, count int) map[string]func() {
	r, dims := seeded(0), []int{count / 2048, 2048}
	values, scratch, stored := normals(r, count, 0.02), normals(r, count, 0.02), make([]byte, 2*count)
	plain, nested := encodeWeight(k, values, tensor.BF16, false), encodeWeight(k, values, tensor.BF16, true)
	decoded, absmax := decodeWeight(k, nested), make([]float32, count/NF4BlockSize)
	fp8 := func(block ...int) func() {
		shape := []int{ceilDiv(dims[0], block[0]), dims[1] / block[1]}
		grid, err := NewScaleGrid(dims, shape, normals(r, product(shape), 1), block)
		if err != nil {
			panic(err)
		}
		w := &FP8{Codes: randomBytes(r, count), Grid: grid, Dims: dims, Rounding: tensor.BF16}
		return func() { w.DecodeWith(k, scratch, 0) }
	}
	return map[string]func(){
		"WidenBF16":       func() { k.Widen(scratch, stored, tensor.BF16) },
		"WidenF16":        func() { k.Widen(scratch, stored, tensor.F16) },
		"NarrowBF16":      func() { k.Narrow(stored, values, tensor.BF16) },
		"NarrowF16":       func() { k.Narrow(stored, values, tensor.F16) },
		"RoundBF16":       func() { k.Round(scratch, tensor.BF16) },
		"FirstBeyond":     func() { k.FirstBeyond(values, tensor.BF16) },
		"Compare":         func() { k.Compare(values, decoded) },
		"FP8Block128":     fp8(128, 128),
		"FP8Block32":      fp8(1, 32),
		"NF4Encode":       func() { k.EncodeNF4(stored, absmax, values) },
		"NF4Decode":       func() { plain.DecodeWith(k, scratch, 0) },
		"NF4DecodeNested": func() { nested.DecodeWith(k, scratch, 0) },
		"NF4Check":        func() { nested.Check(k, values, decoded, 0) },
	}
}

func reportRate(b *testing.B, elements int) {
	b.ReportMetric(float64(elements)*float64(b.N)/float64(b.Elapsed().Nanoseconds()), "Gelements/s")
}

func BenchmarkTile(b *testing.B) {
	const count = 8192
	for _, level := range simd.Levels() {
		jobs := tileJobs(Kernels{level}, count)
		for _, name := range slices.Sorted(maps.Keys(jobs)) {
			b.Run(level.String()+"/"+name, func(b *testing.B) {
				work := jobs[name]
				for b.Loop() {
					work()
				}
				reportRate(b, count)
			})
		}
	}
}

func BenchmarkDoubleQuantize(b *testing.B) {
	absmax := normals(seeded(0), 1<<18, 0.01)
	for b.Loop() {
		DoubleQuantize(absmax)
	}
	reportRate(b, len(absmax))
}
