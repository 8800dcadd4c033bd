package format_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

type (
	tensors = codectest.Tensors
	stored  = codectest.Tensor
)

const f32, bf16, e4m3 = safetensors.F32, safetensors.BF16, safetensors.F8E4M3

func quantized(settings string) string { return `{"quantization_config": ` + settings + `}` }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// expectValues reads m.weight whole, in random runs on both kinds of kernel, and as the tensor library does.
func expectValues(t *testing.T, model *codec.Model, want []float32) {
	t.Helper()
	codectest.SameBits(t, codectest.Values(t, model, "m.weight"), want)
	weight, _ := model.Weight("m.weight")
	decoder, random := must(weight.Decoder()), rand.New(rand.NewPCG(1, 1))
	for i := range 40 {
		first := random.IntN(len(want))
		got := make([]float32, random.IntN(min(len(want)-first, 3000)+1))
		decoder.Decode([]quant.Kernels{quant.Fast, quant.Portable}[i%2], got, first)
		codectest.SameBits(t, got, want[first:][:len(got)])
		weight.Span(first, len(got)) // must lie inside the tensor
	}
	got, rounded := make([]float32, len(want)), slices.Clone(want)
	must(weight.Packed()).Decode(got, 0)
	quant.Portable.Round(rounded, weight.DType)
	codectest.SameBits(t, got, rounded)
}

// expectRefusal wants a folder refused, on opening or on reading a weight's scales, in words that hold each phrase.
func expectRefusal(t *testing.T, dir string, phrases ...string) {
	t.Helper()
	model, err := reader.OpenPath(t.Context(), storage.Any{}, dir)
	if err == nil {
		defer model.Close()
		for _, weight := range model.Weights() {
			if weight.IsFloat() && err == nil {
				_, err = weight.Decoder()
			}
		}
	}
	if !job.IsRefusal(err) {
		t.Fatalf("got %v, want a refusal", err)
	}
	for _, phrase := range append(phrases, dir) {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("%q does not say %q", err, phrase)
		}
	}
}

// encode stores values as the BF16 model's m.weight.
func encode(encoding codec.Streamed, values []float32, shape ...int) tensors {
	weight := &codec.Weight{Name: "m.weight", Shape: shape, DType: tensor.BF16}
	encoder, infos := encoding.NewEncoder(weight), encoding.Tensors(weight)
	if surveyor, surveys := encoder.(codec.Surveyor); surveys {
		surveyor.Survey(quant.Fast, values, 0)
		for first := 0; first < len(values); first += surveyor.BandSize() {
			surveyor.Settle(first)
		}
	}
	codes := make([]byte, infos[0].Bytes())
	encoder.Encode(quant.Fast, codes, slices.Clone(values), 0)
	return named(infos, append([][]byte{codes}, encoder.Finish()...))
}

func named(infos []safetensors.Info, data [][]byte) tensors {
	result := tensors{}
	for i, info := range infos {
		result[info.Name] = stored{DType: info.DType, Shape: info.Shape, Data: data[i]}
	}
	return result
}
