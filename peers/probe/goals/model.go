package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// llama is a model's config.json, as far as it gives the shapes.
type llama struct {
	Layers     int `json:"num_hidden_layers"`
	Hidden     int `json:"hidden_size"`
	MLP        int `json:"intermediate_size"`
	Heads      int `json:"num_attention_heads"`
	KVHeads    int `json:"num_key_value_heads"`
	Vocabulary int `json:"vocab_size"`
}

func (l llama) tensors() (all []safetensors.Info) {
	add := func(module string, shape ...int) {
		all = append(all, safetensors.Info{Name: module + ".weight", DType: safetensors.BF16, Shape: shape})
	}
	add("model.embed_tokens", l.Vocabulary, l.Hidden)
	for layer := range l.Layers {
		block, kv := fmt.Sprintf("model.layers.%d.", layer), l.Hidden/l.Heads*l.KVHeads
		add(block+"input_layernorm", l.Hidden)
		add(block+"self_attn.q_proj", l.Hidden, l.Hidden)
		add(block+"self_attn.k_proj", kv, l.Hidden)
		add(block+"self_attn.v_proj", kv, l.Hidden)
		add(block+"self_attn.o_proj", l.Hidden, l.Hidden)
		add(block+"post_attention_layernorm", l.Hidden)
		add(block+"mlp.gate_proj", l.MLP, l.Hidden)
		add(block+"mlp.up_proj", l.MLP, l.Hidden)
		add(block+"mlp.down_proj", l.Hidden, l.MLP)
	}
	add("model.norm", l.Hidden)
	add("lm_head", l.Vocabulary, l.Hidden)
	return all
}

// normal is the distribution of a tensor's values.
type normal struct{ mean, deviation float64 }

// distribution keeps the hidden states near unit size at any depth, so that a quantized copy passes validation.
func (l llama) distribution(info safetensors.Info) normal {
	switch {
	case len(info.Shape) == 1:
		return normal{1, 0.1}
	case strings.Contains(info.Name, "embed_tokens"):
		return normal{0, 1}
	case strings.Contains(info.Name, "o_proj"), strings.Contains(info.Name, "down_proj"):
		return normal{0, 1 / math.Sqrt(float64(info.Shape[1]*l.Layers))}
	}
	return normal{0, 1 / math.Sqrt(float64(info.Shape[1]))}
}

// poolValues is how many values are drawn for each distribution. Rows are cut from them, as
// drawing billions would take longer than the jobs that are timed.
const poolValues = 1 << 22

func (n normal) draw(random *rand.Rand) []byte {
	values, pool := make([]float32, poolValues), make([]byte, 2*poolValues)
	for i := range values {
		values[i] = float32(n.mean + n.deviation*random.NormFloat64())
	}
	quant.Portable.Narrow(pool, values, tensor.BF16)
	return pool
}

// write saves a model of random BF16 weights, with no tokenizer.
func (l llama) write(folder string, random *rand.Rand) error {
	config := struct {
		llama
		Architectures []string `json:"architectures"`
		ModelType     string   `json:"model_type"`
		DType         string   `json:"torch_dtype"`
	}{l, []string{"LlamaForCausalLM"}, "llama", "bfloat16"}
	if err := errors.Join(os.Mkdir(folder, 0o755), writeJSON(filepath.Join(folder, "config.json"), config)); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(folder, "model.safetensors"))
	if err != nil {
		return err
	}
	pools := map[normal][]byte{}
	err = safetensors.Write(file, l.tensors(), func(info safetensors.Info) []byte {
		distribution, columns := l.distribution(info), info.Shape[len(info.Shape)-1]
		if pools[distribution] == nil {
			pools[distribution] = distribution.draw(random)
		}
		data := make([]byte, 0, info.Bytes())
		for range info.Elements() / columns {
			data = append(data, pools[distribution][2*random.IntN(poolValues-columns):][:2*columns]...)
		}
		return data
	})
	return errors.Join(err, file.Close())
}

func (l llama) randomWindows(count, length int, random *rand.Rand) [][]int {
	windows := make([][]int, count)
	for i := range windows {
		for range length {
			windows[i] = append(windows[i], random.IntN(l.Vocabulary))
		}
	}
	return windows
}

// writeRows saves windows as a data set for --calibration or --text.
func writeRows(path string, windows [][]int) error {
	var rows []map[string][]int
	for _, ids := range windows {
		rows = append(rows, map[string][]int{"input_ids": ids})
	}
	return writeJSON(path, rows)
}

func writeJSON(path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o644)
}
