package codec_test

import (
	"bytes"
	"sync/atomic"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage/storagetest"
)

func TestSpanDecoderFetchesOnlyWhatIsRead(t *testing.T) {
	const elements = 48 << 20
	var file bytes.Buffer
	one := []byte{0x80, 0x3F}
	tensors := []safetensors.Info{{Name: "huge", DType: safetensors.BF16, Shape: []int{elements}}}
	if err := safetensors.Write(&file, tensors, func(safetensors.Info) []byte { return bytes.Repeat(one, elements) }); err != nil {
		t.Fatal(err)
	}
	bucket := storagetest.NewBucket()
	bucket.Put(bucket.URL+"/huge.safetensors", file.Bytes())
	var fetched atomic.Int64
	bucket.OnRead = func(_ string, length int) error {
		fetched.Add(int64(length))
		return nil
	}
	model, err := codec.OpenPath(bucket.URL + "/huge.safetensors")
	if err != nil {
		t.Fatal(err)
	}
	weight := model.Weights()[0]
	decoder, err := weight.SpanDecoder()
	if err != nil {
		t.Fatal(err)
	}
	values := make([]float32, codec.RunAlignment)
	span := weight.Span(elements/2, len(values))
	safetensors.Prefetch(span)
	decoder.Decode(quant.Fast, values, elements/2)
	safetensors.Release(span)
	if model.Close(); values[0] != 1 || fetched.Load() > weight.Bytes()/3 {
		t.Errorf("decoded %v after fetching %d of %d bytes", values[0], fetched.Load(), weight.Bytes())
	}
}
