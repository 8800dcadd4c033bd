package validate

import (
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

func TestConfigMustTellOfTheWeights(t *testing.T) {
	values := codectest.Normals(1, side*side, 0.02)
	dense := codectest.Tensors{"a.weight": codectest.Floats(safetensors.BF16, values, side, side)}
	weight := &codec.Weight{Name: "a.weight", Shape: []int{side, side}, DType: tensor.BF16}
	encoder, infos, packed := format.NF4{}.NewEncoder(weight), format.NF4{}.Tensors(weight), codectest.Tensors{}
	codes := make([]byte, infos[0].Bytes())
	encoder.Encode(quant.Fast, codes, values, 0)
	for i, data := range append([][]byte{codes}, encoder.Finish()...) {
		packed[infos[i].Name] = codectest.Tensor{DType: infos[i].DType, Shape: infos[i].Shape, Data: data}
	}
	for _, c := range []struct {
		tensors      codectest.Tensors
		config, want string
	}{
		{dense, `{}`, ""},
		{dense, `{"quantization_config": {"quant_method": "fp8"}}`, "weights are dense"},
		{packed, `{"quantization_config": {"quant_method": "bitsandbytes"}}`, ""},
		{packed, `{}`, "does not say so"},
	} {
		if got := methodFault(codectest.Open(t, c.tensors.Write(t, c.config))); (got == "") != (c.want == "") ||
			!strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", c.config, got, c.want)
		}
	}
}
