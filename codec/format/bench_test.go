package format_test

import (
	"maps"
	"slices"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// A power of two is the hardest width to transpose. Rates are in bytes of BF16.
const benchRows, benchColumns, benchTile = 2048, 4096, codec.RunAlignment

var benchEncodings = map[string]codec.Streamed{
	"bf16": codec.Dense{DType: tensor.BF16}, "nf4": format.NF4{DoubleQuant: true}, "fp8 block": format.FP8{},
	"fp8 channel": format.FP8{PerChannel: true},
}

func benchEach[T any](b *testing.B, cases map[string]T, prepare func(b *testing.B, c T) func()) {
	for _, name := range slices.Sorted(maps.Keys(cases)) {
		b.Run(name, func(b *testing.B) {
			run := prepare(b, cases[name])
			b.SetBytes(2 * benchRows * benchColumns)
			for b.Loop() {
				run()
			}
		})
	}
}

func BenchmarkDecode(b *testing.B) {
	values, m := codectest.Normals(1, benchRows*benchColumns, 0.02), sampleInt4(benchRows, benchColumns, 128)
	folders := map[string]string{"gptq act order": codectest.GPTQ.Store(shuffled(m), "m").Write(b,
		codectest.GPTQ.Config("", 128))}
	for _, name := range []string{"gemm", "gptq", "packed"} {
		folders[name] = int4Layouts[name].Store(m, "m").Write(b, int4Layouts[name].Config("", 128))
	}
	for name, encoding := range benchEncodings {
		folders[name] = encode(encoding, values, benchRows, benchColumns).Write(b, quantized(blocks128))
	}
	benchEach(b, folders, func(b *testing.B, dir string) func() {
		weight, _ := codectest.Open(b, dir).Weight("m.weight")
		return func() {
			decoder := must(weight.Decoder())
			for first := 0; first < len(values); first += benchTile {
				decoder.Decode(quant.Fast, values[:benchTile], first)
			}
		}
	})
}

func BenchmarkEncode(b *testing.B) {
	weight := &codec.Weight{Name: "m.weight", Shape: []int{benchRows, benchColumns}, DType: tensor.BF16}
	tile, dst := codectest.Normals(1, benchTile, 0.02), make([]byte, 2*benchTile)
	benchEach(b, benchEncodings, func(_ *testing.B, encoding codec.Streamed) func() {
		return func() {
			encoder := encoding.NewEncoder(weight)
			if surveyor, surveys := encoder.(codec.Surveyor); surveys {
				for first := 0; first < weight.Elements(); first += benchTile {
					surveyor.Survey(quant.Fast, tile, first)
				}
				for first := 0; first < weight.Elements(); first += surveyor.BandSize() {
					surveyor.Settle(first)
				}
			}
			for first := 0; first < weight.Elements(); first += benchTile {
				encoder.Encode(quant.Fast, dst, tile, first)
			}
			encoder.Finish()
		}
	})
}

func BenchmarkPackInt4(b *testing.B) {
	weight, m := &codec.Weight{Name: "m.weight", Shape: []int{benchRows, benchColumns},
		DType: tensor.BF16}, sampleInt4(benchRows, benchColumns, 128)
	benchEach(b, map[string]string{"gemm": job.LayoutGEMM, "packed": job.LayoutCompressedTensors},
		func(_ *testing.B, layout string) func() {
			return func() { format.Int4{Layout: layout, GroupSize: 128}.Pack(weight, codesOf(m)) }
		})
}
