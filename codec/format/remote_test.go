package format_test

import (
	"sync/atomic"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/paging"
	"github.com/requant-project/requant/storage/storagetest"
)

func TestSpanDecoderFetchesOnlyWhatIsRead(t *testing.T) {
	const side, experts = 8192, "model.layers.0.mlp.experts.down_proj"
	zeros := codectest.Zeros
	for name, c := range map[string]struct {
		config  string
		tensors codectest.Tensors
	}{
		"dense": {"{}", codectest.Tensors{"m.weight": zeros(safetensors.BF16, side, side)}},
		"packed int4": {codectest.Packed.Config("", -1), codectest.Tensors{
			"m.weight_packed": zeros(safetensors.I32, 4*side, side/8),
			"m.weight_shape":  codectest.Integers(safetensors.I64, 4*side, side),
			"m.weight_scale":  zeros(safetensors.F16, 4*side, 1), "m.weight_zero_point": zeros(safetensors.I32, side/2, 1),
		}},
		"fused FP8 experts": {`{"model_type": "qwen3_moe"}`, codectest.Tensors{
			experts: zeros(safetensors.F8E4M3, 16, side/8, side), experts + "_scale": zeros(safetensors.F32, 16),
		}},
	} {
		t.Run(name, func(t *testing.T) {
			bucket, file := storagetest.NewBucket(), c.tensors.File(t)
			bucket.Put(bucket.URL+"/model/model.safetensors", file)
			bucket.Put(bucket.URL+"/model/config.json", []byte(c.config))
			var fetched atomic.Int64
			bucket.OnRead = func(_ string, length int) error {
				fetched.Add(int64(length))
				return nil
			}
			model := must(reader.OpenPath(t.Context(), storage.Any{}, bucket.URL+"/model"))
			names := view.ExpertNames{Gate: "gate", Up: "up", Down: "down"}
			weight := view.SplitExperts(model, view.ExpertLayout{Names: names}).Weights()[0]
			decoder, values := must(weight.SpanDecoder()), codectest.Normals(1, codec.RunAlignment, 1)
			span := weight.Span(weight.Elements()/2, len(values))
			paging.Prefetch(span)
			decoder.Decode(quant.Fast, values, weight.Elements()/2)
			paging.Release(span)
			if model.Close(); values[0] != 0 || fetched.Load() > int64(len(file))/2 {
				t.Errorf("decoded %v after fetching %d of %d bytes", values[0], fetched.Load(), len(file))
			}
		})
	}
}
