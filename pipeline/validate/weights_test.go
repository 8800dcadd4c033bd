package validate

import (
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/quant"
)

const side = 128

// skewed is a decoder whose vector code is wrong in the last element of a run.
type skewed struct{ codec.Decoder }

func (s skewed) Decode(k quant.Kernels, dst []float32, first int) {
	if s.Decoder.Decode(k, dst, first); k != quant.Portable {
		dst[len(dst)-1]++
	}
}

func TestVectorCodeIsHeldToItsPortableTwin(t *testing.T) {
	if quant.Fast == quant.Portable {
		t.Skip("this CPU runs no vector code")
	}
	values := codectest.Floats(safetensors.BF16, codectest.Normals(3, side*side, 1), side, side)
	dir := codectest.Tensors{"m.weight": values}.Write(t, "{}")
	weight := codectest.Open(t, dir).Weights()[0]
	err := stream.Run(t.Context(), []int{weight.Elements()}, func(int) (stream.Handler, error) {
		handler, err := newComparer(Pair{weight, weight}, &Result{})
		both := handler.(*comparer)
		both.source, both.candidate = skewed{both.source}, skewed{both.candidate}
		return both, err
	}, func(int64, int64) {})
	if err == nil || !strings.Contains(err.Error(), "REQUANT_SIMD=portable") {
		t.Errorf("got %v", err)
	}
}
