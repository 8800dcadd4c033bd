package format_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

var int4Layouts = map[string]codectest.Int4Layout{"gemm": codectest.GEMM, "gptq": codectest.GPTQ,
	"gptq v2": codectest.GPTQV2, "packed": codectest.Packed}

// sampleInt4 has every zero point, 0 and 15 included.
func sampleInt4(rows, columns, groupSize int) codectest.Int4 {
	m, random := codectest.RoundToInt4(codectest.Normals(rows, rows*columns, 0.02), rows,
		groupSize), rand.New(rand.NewPCG(2, 2))
	for i := range m.Zeros {
		m.Zeros[i] = byte(random.IntN(16))
	}
	return m
}

func shuffled(m codectest.Int4) codectest.Int4 {
	m.Group = slices.Clone(m.Group)
	rand.New(rand.NewPCG(3, 3)).Shuffle(m.Columns, func(i, j int) { m.Group[i], m.Group[j] = m.Group[j], m.Group[i] })
	return m
}

func codesOf(m codectest.Int4) round.Codes {
	return round.Codes{Codes: m.Codes, Steps: m.Scales, Zeros: m.Zeros}
}

func TestEveryInt4Layout(t *testing.T) {
	for name, layout := range int4Layouts {
		samples := []codectest.Int4{sampleInt4(8, 32, 32), sampleInt4(296, 384, 128), sampleInt4(24, 200, 64),
			sampleInt4(16, 88, 88), sampleInt4(16, 48, 16)}
		if name == "packed" {
			samples = append(samples, sampleInt4(13, 67, 67), sampleInt4(3, 70, 32))
		}
		if name != "gemm" {
			samples = append(samples, shuffled(sampleInt4(136, 96, 32)))
		}
		for _, m := range samples {
			t.Run(fmt.Sprint(name, m.Rows, m.Columns, m.GroupSize), func(t *testing.T) {
				size := m.GroupSize
				if size == m.Columns {
					size = -1
				}
				expectValues(t, codectest.Open(t, layout.Store(m, "m").Write(t, layout.Config("", size))), m.Values())
			})
		}
	}
}

func TestZeroPointsOfCompressedTensors(t *testing.T) {
	m := sampleInt4(12, 64, 32)
	old := codectest.Packed.Store(m, "m")
	signed := stored{DType: safetensors.I8, Shape: []int{12, 2}}
	for _, zero := range m.Zeros {
		signed.Data = append(signed.Data, zero-8)
	}
	old["m.weight_zero_point"], old["m.weight_g_idx"] = signed, codectest.Integers(safetensors.I32,
		slices.Repeat([]int{-1}, 64)...)
	asymmetric := codectest.Packed.Config("", 32)
	expectValues(t, codectest.Open(t, old.Write(t, asymmetric)), m.Values())

	symmetric := strings.Replace(asymmetric, `"symmetric": false,`, "", 1)
	expectRefusal(t, old.Write(t, symmetric), "loaders would ignore")
	delete(old, "m.weight_zero_point")
	expectRefusal(t, old.Write(t, asymmetric), "m.weight_zero_point")
	m.Zeros = bytes.Repeat([]byte{8}, len(m.Zeros))
	expectValues(t, codectest.Open(t, old.Write(t, symmetric)), m.Values())
}

func TestInt4SettingsInFilesOfTheirOwn(t *testing.T) {
	m := sampleInt4(8, 64, 32)
	for file, c := range map[string]struct {
		layout   codectest.Int4Layout
		settings string
	}{
		"quant_config.json":    {codectest.GEMM, `{"w_bit": 4, "q_group_size": 32, "zero_point": true}`},
		"quantize_config.json": {codectest.GPTQ, `{"bits": 4, "group_size": 32, "desc_act": false}`},
	} {
		files := map[string][]byte{"config.json": []byte("{}"), file: []byte(c.settings),
			"model.safetensors": c.layout.Store(m, "m").File(t)}
		model := codectest.Open(t, codectest.Folder(t, files))
		expectValues(t, model, m.Values())
		if !reader.DescribesQuantization(model, file) {
			t.Errorf("%s would be copied", file)
		}
	}
}

func TestPanelsServeManyReaders(t *testing.T) {
	m := sampleInt4(128*40, 32, 32)
	weight, _ := codectest.Open(t, codectest.GEMM.Store(m, "m").Write(t, codectest.GEMM.Config("", 32))).Weight("m.weight")
	decoder, got := must(weight.Decoder()), make([]float32, len(m.Codes))
	var readers sync.WaitGroup
	for _, part := range rand.New(rand.NewPCG(4, 4)).Perm(len(got) / 1280) {
		readers.Go(func() { decoder.Decode(quant.Fast, got[part*1280:][:1280], part*1280) })
	}
	readers.Wait()
	codectest.SameBits(t, got, m.Values())
}

func TestPackAndRepackWriteTheLayouts(t *testing.T) {
	m := sampleInt4(264, 320, 64)
	halves := m // the same matrix in groups of 32
	halves.Scales, halves.Zeros = nil, nil
	for i := range m.Scales {
		halves.Scales, halves.Zeros = append(halves.Scales, m.Scales[i], m.Scales[i]), append(halves.Zeros, m.Zeros[i],
			m.Zeros[i])
	}
	for layout, oracle := range map[string]codectest.Int4Layout{job.LayoutGEMM: codectest.GEMM,
		job.LayoutCompressedTensors: codectest.Packed} {
		encoding, weight := format.Int4{Layout: layout, GroupSize: 64}, &codec.Weight{Name: "m.weight",
			Shape: []int{264, 320}, DType: tensor.F16}
		written := named(encoding.Tensors(weight), encoding.Pack(weight, codesOf(m)))
		if !cmp.Equal(written, oracle.Store(m, "m"), cmp.Comparer(bytes.Equal)) {
			t.Errorf("Pack does not write the %s layout", layout)
		}
		expectValues(t, codectest.Open(t, written.Write(t, oracle.Config("", 64))), m.Values())

		encoding.GroupSize = 32
		for name, from := range int4Layouts {
			weight, _ := codectest.Open(t, from.Store(m, "m").Write(t, from.Config("", 64))).Weight("m.weight")
			repacker := must(encoding.NewRepacker(weight))
			var codes []byte
			for first := 0; first < len(m.Codes); first += repacker.StripSize() {
				offset, strip := repacker.Strip(bytes.Repeat([]byte{0xFF}, 30000), first)
				codes = append(codes[:offset], strip...)
			}
			if !cmp.Equal(named(encoding.Tensors(weight), append([][]byte{codes}, repacker.Tables()...)),
				oracle.Store(halves, "m"), cmp.Comparer(bytes.Equal)) {
				t.Errorf("repacking %s does not write the %s layout", name, layout)
			}
		}
	}
}

func TestPublishedNibbleOrders(t *testing.T) {
	weight, scales, zeros := &codec.Weight{Name: "m.weight", Shape: []int{8, 32}}, make([]float32, 8), make([]byte, 8)
	byRow, byColumn := make([]byte, 8*32), make([]byte, 8*32)
	for i := range byRow {
		byRow[i], byColumn[i] = byte(i/32), byte(i%8)
	}
	if got := (format.Int4{Layout: job.LayoutGEMM, GroupSize: 32}).Pack(weight,
		round.Codes{Codes: byRow, Steps: scales, Zeros: zeros})[0][:4]; !bytes.Equal(got, []byte{0x20, 0x64, 0x31, 0x75}) {
		t.Errorf("GEMM packs 0 to 7 as % x", got)
	}
	if got := (format.Int4{Layout: job.LayoutCompressedTensors, GroupSize: 32}).Pack(weight, round.Codes{Codes: byColumn,
		Steps: scales, Zeros: zeros})[0][:4]; !bytes.Equal(got, []byte{0x10, 0x32, 0x54, 0x76}) {
		t.Errorf("compressed-tensors packs 0 to 7 as % x", got)
	}
}

func TestBadInt4IsRefused(t *testing.T) {
	m, zeros := sampleInt4(16, 64, 32), codectest.Zeros
	const i32, f16 = safetensors.I32, safetensors.F16
	for name, c := range map[string]struct {
		layout codectest.Int4Layout
		// part replaces a tensor or, with no dtype, removes it.
		name   string
		part   stored
		phrase string
	}{
		"no scales":        {codectest.GEMM, "m.scales", stored{}, "no shard holds m.scales"},
		"no zeros":         {codectest.GPTQ, "m.qzeros", stored{}, "no shard holds m.qzeros"},
		"no codes":         {codectest.GEMM, "m.qweight", stored{}, "none beside it"},
		"no shape":         {codectest.Packed, "m.weight_shape", stored{}, "no shard holds m.weight_shape"},
		"other group size": {codectest.GEMM, "m.scales", zeros(f16, 4, 16), "group sizes"},
		"too few scales":   {codectest.Packed, "m.weight_scale", zeros(f16, 8, 2), "should be F16 [16 2]"},
		"8-bit zeros":      {codectest.GPTQ, "m.qzeros", zeros(i32, 2, 4), "holds 8-bit codes"},
		"integer scales":   {codectest.GEMM, "m.scales", zeros(i32, 2, 16), "no type for a scale"},
		"infinite scale": {codectest.GEMM, "m.scales",
			codectest.Floats(f16, slices.Repeat([]float32{float32(math.Inf(1))}, 32), 2, 16), "+Inf"},
		"wrong shape": {codectest.Packed, "m.weight_shape", codectest.Integers(safetensors.I64, 16, 1<<62),
			"not the shape"},
		"group too high": {codectest.GPTQ, "m.g_idx", codectest.Integers(i32, slices.Repeat([]int{2}, 64)...), "group index"},
		"byte codes":     {codectest.Packed, "m.weight_packed", zeros(safetensors.U8, 16, 32), "matrix of I32"},
		"dense twin":     {codectest.GEMM, "m.weight", zeros(f16, 16, 64), "both hold m.weight"},
	} {
		t.Run(name, func(t *testing.T) {
			parts := c.layout.Store(m, "m")
			if parts[c.name] = c.part; c.part.DType == "" {
				delete(parts, c.name)
			}
			expectRefusal(t, parts.Write(t, c.layout.Config("", 32)), c.phrase)
		})
	}
}
