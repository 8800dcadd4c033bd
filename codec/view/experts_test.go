package view_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
)

var usualNames = view.ExpertNames{Module: "mlp", Gate: "gate_proj", Up: "up_proj", Down: "down_proj"}

func TestFusedFP8ExpertsSplitWithTheirScales(t *testing.T) {
	const name, experts, width, hidden = "model.layers.0.mlp.experts.gate_up_proj", 3, 6, 10
	for _, test := range []struct {
		scaleShape []int
		block      string
		// scaleAt gives the index of the scale of one element.
		scaleAt func(expert, row, column int) int
	}{
		{[]int{3, 3, 3}, "[4,4]", func(e, r, c int) int { return 9*e + r/4*3 + c/4 }}, // up starts inside a block
		{[]int{3, 4, 2}, "[3,5]", func(e, r, c int) int { return 8*e + r/3*2 + c/5 }},
		{[]int{3, 1, 1}, "[128,128]", func(e, _, _ int) int { return e }},
		{[]int{3, 12, 1}, "null", func(e, r, _ int) int { return 12*e + r }},
		{[]int{3, 12}, "null", func(e, r, _ int) int { return 12*e + r }},
		{[]int{3, 1, 10}, "null", func(e, _, c int) int { return 10*e + c }},
		{[]int{3}, "null", func(e, _, _ int) int { return e }},
		{[]int{}, "null", func(_, _, _ int) int { return 0 }},
	} {
		// Code i is 2^(i%7 - 3), and scale i is i+1.
		var shard bytes.Buffer
		err := safetensors.Write(&shard, []safetensors.Info{
			{Name: name, DType: safetensors.F8E4M3, Shape: []int{experts, 2 * width, hidden}},
			{Name: name + "_scale_inv", DType: safetensors.F32, Shape: test.scaleShape},
		}, func(info safetensors.Info) (data []byte) {
			for i := range info.Elements() {
				if info.Name == name {
					data = append(data, byte(i%7+4)<<3)
				} else {
					data, _ = binary.Append(data, binary.LittleEndian, float32(i+1))
				}
			}
			return data
		})
		if err != nil {
			t.Fatal(err)
		}
		folder := t.TempDir()
		config := `{"model_type": "qwen3_moe", "quantization_config": {"quant_method": "fp8", "weight_block_size": ` +
			test.block + `}}`
		for file, content := range map[string][]byte{"config.json": []byte(config), "model.safetensors": shard.Bytes()} {
			if err := os.WriteFile(filepath.Join(folder, file), content, 0o644); err != nil {
				t.Fatal(err)
			}
		}
		whole, err := reader.OpenPath(t.Context(), storage.Any{}, folder)
		if err != nil {
			t.Fatalf("scales %v: %v", test.scaleShape, err)
		}
		defer whole.Close()
		split := view.SplitExperts(whole, view.ExpertLayout{Names: usualNames})
		if got, want := split.Summary(""), whole.Summary(""); got != want || len(split.Weights()) != 2*experts {
			t.Fatalf("scales %v: %d weights sum up to %+v, want %+v", test.scaleShape, len(split.Weights()), got, want)
		}
		for i, weight := range split.Weights() {
			decoder, err := weight.Decoder()
			if err != nil {
				t.Fatal(err)
			}
			got, want := make([]float32, width*hidden), make([]float32, width*hidden)
			decoder.Decode(quant.Fast, got, 0)
			for j := range want {
				want[j] = float32(int(1)<<((i*len(want)+j)%7)) / 8 * float32(test.scaleAt(i/2, i%2*width+j/hidden, j%hidden)+1)
			}
			wantName := fmt.Sprintf("model.layers.0.mlp.experts.%d.%s_proj.weight", i/2, []string{"gate", "up"}[i%2])
			if weight.Name != wantName || !slices.Equal(got, want) {
				t.Errorf("scales %v: %s is %v, want %s as %v", test.scaleShape, weight.Name, got, wantName, want)
			}
		}
	}
}

// randomFused returns a fused tensor and, if it is FP8, its scales in blocks of 4.
func randomFused(random *rand.Rand, dtype safetensors.DType, name string, shape ...int) codectest.Tensors {
	count := safetensors.Info{Shape: shape}.Elements()
	if dtype != safetensors.F8E4M3 {
		return codectest.Tensors{name: codectest.Floats(dtype, codectest.Normals(random.Int(), count, 1), shape...)}
	}
	codes := codectest.Zeros(dtype, shape...)
	for i := range codes.Data {
		codes.Data[i] = byte(random.IntN(0x7F))
	}
	grid := []int{shape[0], (shape[1] + 3) / 4, (shape[2] + 3) / 4}
	scales := codectest.Normals(random.Int(), grid[0]*grid[1]*grid[2], 1)
	return codectest.Tensors{name: codes, name + "_scale_inv": codectest.Floats(safetensors.F32, scales, grid...)}
}

func TestTransposedExpertsSplitIntoLinearLayers(t *testing.T) {
	const module, experts = "model.layers.0.experts.", 2
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 24 {
		dtype := []safetensors.DType{safetensors.BF16, safetensors.F32, safetensors.F8E4M3}[round%3]
		// Every other round has sizes that the fast path takes.
		step := 1 + 3*(round%2)
		width, hidden := step*(1+random.IntN(40)), step*(81+random.IntN(20))
		layout := view.ExpertLayout{Names: usualNames, Order: view.EitherOrder, Interleaved: round%4 < 2}
		tensors := randomFused(random, dtype, module+"gate_up_proj", experts, hidden, 2*width)
		maps.Copy(tensors, randomFused(random, dtype, module+"down_proj", experts, width, hidden))
		maps.Copy(tensors, randomFused(random, safetensors.BF16, module+"gate_up_proj_bias", experts, 2*width))
		config := `{"hidden_size": %d, "quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}`
		whole := codectest.Open(t, tensors.Write(t, fmt.Sprintf(config, hidden)))
		split := view.SplitExperts(whole, layout)
		if got, want := split.Summary(""), whole.Summary(""); got != want {
			t.Fatalf("the parts sum up to %+v, want %+v", got, want)
		}

		check := func(part, fused string, first, outputs, inputs int) {
			stored := codectest.Values(t, whole, module+fused)
			allOutputs := len(stored) / experts / inputs
			for expert := range experts {
				want := make([]float32, outputs*inputs)
				for i := range want {
					want[i] = stored[(expert*inputs+i%inputs)*allOutputs+first+i/inputs]
				}
				codectest.SameBits(t, codectest.Values(t, split, fmt.Sprint(module, expert, ".", part)), want)
				weight, _ := split.Weight(fmt.Sprint(module, expert, ".", part))
				if rows, isDense := weight.DenseRows(); isDense {
					from := random.IntN(outputs)
					if !bytes.Equal(rows(from, outputs-from), codec.Narrowed(want[from*inputs:], weight.DType)) {
						t.Fatalf("the rows of %s from %d on are wrong", weight.Name, from)
					}
				}
			}
		}
		check("down_proj.weight", "down_proj", 0, hidden, width)
		if layout.Interleaved {
			check("gate_up_proj.weight", "gate_up_proj", 0, 2*width, hidden)
			check("gate_up_proj.bias", "gate_up_proj_bias", 0, 2*width, 1)
			continue
		}
		check("gate_proj.weight", "gate_up_proj", 0, width, hidden)
		check("up_proj.weight", "gate_up_proj", width, width, hidden)
		check("up_proj.bias", "gate_up_proj_bias", width, width, 1)
	}
}

func TestEitherOrderPrefersOutputsFirst(t *testing.T) {
	const name = "model.layers.0.mlp.experts.down_proj"
	tensors := codectest.Tensors{name: codectest.Floats(safetensors.F32, []float32{1, 2, 3, 4}, 1, 2, 2)}
	whole := codectest.Open(t, tensors.Write(t, `{"text_config": {"hidden_size": 2}}`))
	split := view.SplitExperts(whole, view.ExpertLayout{Names: usualNames, Order: view.EitherOrder})
	got := codectest.Values(t, split, "model.layers.0.mlp.experts.0.down_proj.weight")
	codectest.SameBits(t, got, []float32{1, 2, 3, 4})
}
