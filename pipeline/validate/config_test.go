package validate

import (
	"strings"
	"testing"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
)

func TestConfigMustTellOfTheWeights(t *testing.T) {
	values := codectest.Normals(1, side*side, 0.02)
	dense := codectest.Tensors{"a.weight": codectest.Floats(safetensors.BF16, values, side, side)}
	packed := encodeSquare(format.NF4{}, "a.weight", values)
	for _, c := range []struct {
		tensors      codectest.Tensors
		config, want string
	}{
		{dense, `{}`, ""},
		{dense, `{"quantization_config": {"quant_method": "fp8"}}`, "weights are dense"},
		{packed, `{"quantization_config": {"quant_method": "bitsandbytes"}}`, ""},
		{packed, `{}`, "does not say so"},
	} {
		if got := untruthfulConfig(codectest.Open(t, c.tensors.Write(t, c.config))); (got == "") != (c.want == "") || !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", c.config, got, c.want)
		}
	}
}
