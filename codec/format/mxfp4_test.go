package format_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
)

const (
	mxfp4Config = `{"quantization_config": {"quant_method": "mxfp4"}}`
	mxfp4Stack  = "mlp.experts.down_proj"
)

func mxfp4Zeros(experts, outputs, blocks int) (codes, scales codectest.Tensor) {
	codes = codectest.Zeros(safetensors.U8, experts, outputs, blocks, 16)
	return codes, codectest.Zeros(safetensors.U8, experts, outputs, blocks)
}

func TestMXFP4ReadsAsTheDenseStackAndByExpert(t *testing.T) {
	const experts, outputs, inputs = 3, 77, 96
	random := rand.New(rand.NewPCG(2, 1))
	codes, scales := mxfp4Zeros(experts, outputs, inputs/32)
	for i := range codes.Data {
		codes.Data[i], scales.Data[i/16] = byte(random.Uint32()), byte(100+random.IntN(50))
	}
	stored, dense := make([]float32, experts*outputs*inputs), make([]float32, experts*outputs*inputs)
	for i := range stored {
		code := codes.Data[i/2] >> (i % 2 * 4) & 15
		value := math.Copysign([]float64{0, 0.5, 1, 1.5, 2, 3, 4, 6}[code&7], 7.5-float64(code))
		stored[i] = float32(math.Ldexp(value, int(scales.Data[i/32])-127))
		dense[(i/inputs/outputs*inputs+i%inputs)*outputs+i/inputs%outputs] = stored[i]
	}
	tensors := codectest.Tensors{mxfp4Stack + "_blocks": codes, mxfp4Stack + "_scales": scales}
	model := codectest.Open(t, tensors.Write(t, mxfp4Config))
	weight := model.Weights()[0]
	if !slices.Equal(weight.Shape, []int{experts, inputs, outputs}) || weight.Bytes() != int64(len(stored))*17/32 {
		t.Fatalf("the stack has shape %v and %d bytes", weight.Shape, weight.Bytes())
	}
	decoder := must(weight.SpanDecoder())
	for run := range 20 {
		first := random.IntN(len(dense))
		got := make([]float32, random.IntN(len(dense)-first))
		decoder.Decode([]quant.Kernels{quant.Fast, quant.Portable}[run%2], got, first)
		codectest.SameBits(t, got, dense[first:][:len(got)])
	}

	split := view.SplitExperts(model, view.ExpertLayout{Names: view.ExpertNames{Down: "down"}, Order: view.InputsFirst})
	last, _ := split.Weight("mlp.experts.2.down.weight")
	got := make([]float32, outputs*inputs)
	must(last.Packed()).Decode(got, 0)
	codectest.SameBits(t, got, stored[2*len(got):])
	if last.Bytes() != weight.Bytes()/experts {
		t.Errorf("one expert reads %d bytes of %d", last.Bytes(), weight.Bytes())
	}
}

func TestDamagedMXFP4IsRefused(t *testing.T) {
	codes, scales := mxfp4Zeros(2, 4, 3)
	_, fewScales := mxfp4Zeros(2, 4, 2)
	_, nanScales := mxfp4Zeros(2, 4, 3)
	nanScales.Data[19] = 255
	const codesName, scalesName = mxfp4Stack + "_blocks", mxfp4Stack + "_scales"
	for want, tensors := range map[string]codectest.Tensors{
		"holds 255 at [1 2 1]":           {codesName: codes, scalesName: nanScales},
		"should be U8 [2 4 3]":           {codesName: codes, scalesName: fewScales},
		"is F32 [2 4 3]":                 {codesName: codes, scalesName: codectest.Zeros(safetensors.F32, 2, 4, 3)},
		"[experts, outputs, blocks, 16]": {codesName: codectest.Zeros(safetensors.U8, 2, 4, 48), scalesName: scales},
		"no shard holds " + scalesName:   {codesName: codes},
		"no codes beside it":             {scalesName: scales},
		"both hold " + mxfp4Stack:        {codesName: codes, scalesName: scales, mxfp4Stack: scales},
		"original layout":                {"block.0.mlp.mlp1_weight.blocks": codes},
	} {
		model, err := reader.OpenPath(t.Context(), storage.Any{}, tensors.Write(t, mxfp4Config))
		if err == nil {
			_, err = model.Weights()[0].Decoder()
			model.Close()
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a refusal with %q", err, want)
		}
	}
}
