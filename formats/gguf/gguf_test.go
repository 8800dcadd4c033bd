package gguf

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
)

var (
	metadata = Metadata{
		"a.count": uint32(7), "a.flag": true, "a.name": "naïve", "a.real": float32(0.5), "a.wide": int64(-1),
		"a.texts": []string{"", "b c"}, "a.types": []int32{1, -2, 3}, "a.none": []float64{},
	}
	tensors = []Tensor{
		{safetensors.Info{Name: "odd", DType: safetensors.BF16, Shape: []int{3, 1}}, [][]byte{{1, 2}, {3, 4, 5, 6}}},
		{safetensors.Info{Name: "last", DType: safetensors.F32, Shape: []int{2, 4}}, [][]byte{bytes.Repeat([]byte{9}, 32)}},
	}
	bucket = storagetest.NewBucket()
)

func encode(t *testing.T) []byte {
	parts, err := Assemble(metadata, tensors)
	if err != nil {
		t.Fatal(err)
	}
	return slices.Concat(parts...)
}

func open(t *testing.T, content []byte) (*safetensors.File, Metadata, error) {
	bucket.Put(bucket.URL+"/a.gguf", content)
	file, found, err := Open(t.Context(), storage.Any{}, bucket.URL+"/a.gguf")
	if err == nil {
		t.Cleanup(func() { file.Close() })
	}
	return file, found, err
}

// llama.cpp is the oracle for the bytes themselves, in peers/test_gguf.py.
func TestReadsWhatWasWritten(t *testing.T) {
	file, found, err := open(t, encode(t))
	if err != nil || !reflect.DeepEqual(found, metadata) {
		t.Fatalf("got %v, %v", found, err)
	}
	for i, want := range tensors {
		got := file.Tensors()[i]
		if !reflect.DeepEqual(got.Info, want.Info) || !bytes.Equal(got.Copy(), slices.Concat(want.Data...)) {
			t.Errorf("got %v with %v, want %v", got.Info, got.Copy(), want)
		}
	}
}

func TestEveryTruncationIsRefused(t *testing.T) {
	content := encode(t)
	for length := len(magic); length < len(content); length++ {
		if _, _, err := open(t, content[:length]); !job.IsRefusal(err) || !strings.Contains(err.Error(), "truncated") {
			t.Fatalf("the first %d bytes give %v", length, err)
		}
	}
}

func TestDamageIsNamed(t *testing.T) {
	content := encode(t)
	after := func(text string) int { return bytes.Index(content, []byte(text)) + len(text) }
	for cause, damage := range map[string]struct {
		offset int
		value  any
	}{
		"not a GGUF file":             {0, uint32(0)},
		"GGUF version 1":              {4, uint32(1)},
		"big-endian":                  {4, uint32(3 << 24)},
		"counts 1000 tensors":         {8, uint64(1000)},
		"1099511627776 metadata keys": {16, uint64(1 << 40)},
		"bytes of text":               {24, ^uint64(0)},
		"items of a list":             {after("a.types") + 8, uint64(1 << 62)},
		"a value of type 13":          {after("a.count"), uint32(13)},
		"has 5 axes":                  {after("odd"), uint32(5)},
		"an axis of length":           {after("odd") + 4, uint64(1 << 61)},
		"ggml type 12":                {after("odd") + 20, uint32(12)},
		"does not start where":        {after("last") + 24, uint64(0)},
	} {
		damaged := slices.Clone(content)
		_, _ = binary.Encode(damaged[damage.offset:], binary.LittleEndian, damage.value)
		if _, _, err := open(t, damaged); !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}

func TestRandomDamageIsReadOrRefused(t *testing.T) {
	content, random := encode(t), rand.New(rand.NewPCG(1, 2))
	for range 500 {
		damaged := slices.Clone(content)
		damaged[random.IntN(len(damaged))] = byte(random.Int())
		if _, _, err := open(t, damaged); err != nil && !job.IsRefusal(err) {
			t.Fatal(err)
		}
	}
}
