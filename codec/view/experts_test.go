package view_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
)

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
		config := `{"model_type": "qwen3_moe", "quantization_config": {"quant_method": "fp8", "weight_block_size": ` + test.block + `}}`
		for file, content := range map[string][]byte{"config.json": []byte(config), "model.safetensors": shard.Bytes()} {
			if err := os.WriteFile(filepath.Join(folder, file), content, 0o644); err != nil {
				t.Fatal(err)
			}
		}
		whole, err := reader.OpenPath(t.Context(), folder)
		if err != nil {
			t.Fatalf("scales %v: %v", test.scaleShape, err)
		}
		defer whole.Close()
		split := view.SplitExperts(whole, view.ExpertNames{Module: "mlp", Gate: "gate_proj", Up: "up_proj", Down: "down_proj"})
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
