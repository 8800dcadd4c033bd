package view_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/safetensors"
)

func TestSeparateExpertsStackInterleavedAndTransposed(t *testing.T) {
	const module = "model.layers.0.mlp.experts."
	layout := view.ExpertLayout{Names: usualNames, Order: view.InputsFirst, Interleaved: true}
	random := rand.New(rand.NewPCG(3, 4))
	for range 8 {
		experts, width, hidden := 1+random.IntN(3), 1+random.IntN(80), 1+random.IntN(150)
		weights, biases := make([]float32, experts*hidden*2*width), make([]float32, experts*2*width)
		tensors := codectest.Tensors{}
		for part := range 2 * experts {
			expert, parity := part/2, part%2
			name := fmt.Sprint(module, expert, []string{".gate_proj", ".up_proj"}[parity])
			weight, bias := codectest.Normals(random.Int(), width*hidden, 1), codectest.Normals(random.Int(), width, 1)
			tensors[name+".weight"] = codectest.Floats(safetensors.F32, weight, width, hidden)
			tensors[name+".bias"] = codectest.Floats(safetensors.F32, bias, width)
			for i, value := range weight {
				weights[(expert*hidden+i%hidden)*2*width+2*(i/hidden)+parity] = value
				biases[expert*2*width+2*(i/hidden)+parity] = bias[i/hidden]
			}
		}
		apart := codectest.Open(t, tensors.Write(t, "{}"))
		stacked := view.StackExperts(apart, layout)
		if len(stacked.Weights()) != 2 || stacked.Summary("") != apart.Summary("") {
			t.Fatalf("%d weights sum up to %+v", len(stacked.Weights()), stacked.Summary(""))
		}
		codectest.SameBits(t, codectest.Values(t, stacked, module+"gate_up_proj"), weights)
		codectest.SameBits(t, codectest.Values(t, stacked, module+"gate_up_proj_bias"), biases)

		again, direct := view.SplitExperts(stacked, layout), view.SplitExperts(apart, layout)
		for _, weight := range direct.Weights() {
			codectest.SameBits(t, codectest.Values(t, again, weight.Name), codectest.Values(t, direct, weight.Name))
		}
	}
}
