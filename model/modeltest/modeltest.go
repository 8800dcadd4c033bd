// Package modeltest writes small checkpoints for tests.
package modeltest

import (
	"bytes"
	"encoding/json"
	"hash/crc32"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// Keys are entries of a config.json.
type Keys = map[string]any

// Config returns the config of a small Llama with the given keys laid over it.
func Config(t testing.TB, keys Keys) *checkpoint.Config {
	t.Helper()
	all := Keys{
		"model_type": "llama", "vocab_size": 40, "hidden_size": 32, "intermediate_size": 48,
		"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
	}
	maps.Copy(all, keys)
	return Must(checkpoint.ParseConfig(Must(json.Marshal(all))(t)))(t)
}

// Weight is a tensor that has yet to be written.
type Weight struct {
	Shape  []int
	Values []float32
}

// Scale multiplies the values.
func (w Weight) Scale(factor float32) {
	for i := range w.Values {
		w.Values[i] *= factor
	}
}

// Hashed makes values that depend on the name alone, sized to keep activations near 1.
// peers/goldens/llama.py makes the same ones.
func Hashed(name string, shape ...int) Weight {
	values := make([]float32, safetensors.Info{Shape: shape}.Elements())
	scale, shift := 0.5, 0.0
	if len(shape) == 2 {
		scale = 2 / math.Sqrt(float64(shape[1]))
	} else if strings.HasSuffix(name, "norm.weight") || strings.HasSuffix(name, "layer_scalar") {
		shift = 1
	} else if strings.HasSuffix(name, "A_log") { // heads that remember from one token to hundreds
		scale, shift = 4, -2
	}
	seed := uint64(crc32.ChecksumIEEE([]byte(name))) << 32
	for i := range values {
		state := seed + uint64(i)
		for range 2 {
			state = (state ^ state>>31) * 0x9E3779B97F4A7C15
		}
		values[i] = float32((float64(state>>40)/(1<<23)-1)*scale + shift)
	}
	return Weight{shape, values}
}

// Checkpoint is a model that a test may change before it is written.
type Checkpoint struct {
	Config  *checkpoint.Config
	Weights map[string]Weight
}

// New makes a model of Config(keys) with Hashed weights.
func New(t testing.TB, keys Keys) Checkpoint {
	t.Helper()
	c := Checkpoint{Config(t, keys), map[string]Weight{}}
	for _, p := range Must(model.ParseConfig(c.Config))(t).Parameters() {
		c.Weights[p.Name] = Hashed(p.Name, p.Shape...)
	}
	return c
}

// Open writes the model in F32 and opens it until the test ends.
func (c Checkpoint) Open(t testing.TB) *codec.Model {
	t.Helper()
	var infos []safetensors.Info
	data := map[string][]byte{}
	for name, weight := range c.Weights {
		infos = append(infos, safetensors.Info{Name: name, DType: safetensors.F32, Shape: weight.Shape})
		data[name] = make([]byte, 4*len(weight.Values))
		quant.Fast.Narrow(data[name], weight.Values, tensor.F32)
	}
	return write(t, c.Config, infos, data)
}

// Convert writes a copy of a model whose blocks' linear weights have the given encoding.
func Convert(t testing.TB, m *codec.Model, encoding codec.Streamed) *codec.Model {
	t.Helper()
	linears := Must(model.ParseConfig(m.Checkpoint.Config))(t).Linears()
	return ConvertWhere(t, m, encoding, func(name string) bool {
		return slices.ContainsFunc(linears, func(l model.Linear) bool { return l.Module+".weight" == name })
	})
}

// ConvertWhere is Convert for the weights that have the wanted names.
func ConvertWhere(t testing.TB, m *codec.Model, encoding codec.Streamed, wanted func(name string) bool) *codec.Model {
	t.Helper()
	var infos []safetensors.Info
	data := map[string][]byte{}
	for _, weight := range m.Weights() {
		chosen := codec.Streamed(codec.Dense{DType: weight.DType})
		if wanted(weight.Name) {
			chosen = encoding
		}
		values := make([]float32, weight.Elements())
		Must(weight.Decoder())(t).Decode(quant.Fast, values, 0)
		encoder := chosen.NewEncoder(weight)
		elements := make([]byte, encoder.Offset(len(values)))
		encoder.Encode(quant.Fast, elements, values, 0)
		parts := append([][]byte{elements}, encoder.Finish()...)
		for i, info := range chosen.Tensors(weight) {
			infos, data[info.Name] = append(infos, info), parts[i]
		}
	}
	config := m.Checkpoint.Config.Clone()
	config.Delete("quantization_config")
	return write(t, config, infos, data)
}

func write(t testing.TB, config *checkpoint.Config, infos []safetensors.Info, data map[string][]byte) *codec.Model {
	t.Helper()
	var shard bytes.Buffer
	if err := safetensors.Write(&shard, infos, func(info safetensors.Info) []byte { return data[info.Name] }); err != nil {
		t.Fatal(err)
	}
	folder := t.TempDir()
	for name, content := range map[string][]byte{checkpoint.ConfigName: config.Bytes(), "model.safetensors": shard.Bytes()} {
		if err := os.WriteFile(filepath.Join(folder, name), content, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return OpenPath(t, folder)
}

// OpenPath opens a checkpoint until the test ends.
func OpenPath(t testing.TB, path string) *codec.Model {
	t.Helper()
	m := Must(reader.OpenPath(t.Context(), storage.Any{}, path))(t)
	t.Cleanup(func() { m.Close() })
	return m
}

// Device returns a CPU device, and fails the test if that ends with a tensor still alive.
func Device(t testing.TB) *tensor.Device { return deviceOn(t, cpu.Default()) }

func deviceOn(t testing.TB, backend tensor.Backend) *tensor.Device {
	dev := tensor.NewDevice(backend)
	t.Cleanup(func() {
		if leaked := dev.LiveBuffers(); leaked != 0 {
			t.Errorf("%d device buffers leaked", leaked)
		}
		dev.Close()
	})
	return dev
}

// Must unwraps a call's result, as in Must(os.Open(path))(t), or ends the test.
func Must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// Tokens draws a window of ids below a vocabulary's size.
func Tokens(seed uint64, count, vocabulary int) []int32 {
	random, tokens := rand.New(rand.NewPCG(seed, 1)), make([]int32, count)
	for i := range tokens {
		tokens[i] = random.Int32N(int32(vocabulary))
	}
	return tokens
}
