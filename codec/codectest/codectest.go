// Package codectest writes checkpoints tensor by tensor, for tests. Its packers are slow
// and share no code with the product, so that they can serve as oracles.
package codectest

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/x448/float16"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
)

// Tensor is a tensor that has yet to be written.
type Tensor struct {
	DType safetensors.DType
	Shape []int
	Data  []byte
}

// Tensors holds a shard's tensors by name.
type Tensors map[string]Tensor

// Floats stores values as F32, F16 or BF16, rounded to nearest even.
func Floats(dtype safetensors.DType, values []float32, shape ...int) Tensor {
	var data []byte
	for _, value := range values {
		switch bits := math.Float32bits(value); dtype {
		case safetensors.F16:
			data = binary.LittleEndian.AppendUint16(data, float16.Fromfloat32(value).Bits())
		case safetensors.BF16:
			data = binary.LittleEndian.AppendUint16(data, uint16((bits+0x7FFF+bits>>16&1)>>16))
		default:
			data = binary.LittleEndian.AppendUint32(data, bits)
		}
	}
	return Tensor{dtype, shape, data}
}

// Integers stores a vector as I32 or I64.
func Integers(dtype safetensors.DType, values ...int) Tensor {
	var data []byte
	for _, value := range values {
		if data = binary.LittleEndian.AppendUint32(data, uint32(value)); dtype == safetensors.I64 {
			data = binary.LittleEndian.AppendUint32(data, uint32(value>>32))
		}
	}
	return Tensor{dtype, []int{len(values)}, data}
}

// Zeros makes a tensor whose every bit is clear.
func Zeros(dtype safetensors.DType, shape ...int) Tensor {
	return Tensor{dtype, shape, make([]byte, safetensors.Info{DType: dtype, Shape: shape}.Bytes())}
}

// Normals returns values that depend on the seed alone.
func Normals(seed, count int, deviation float64) []float32 {
	random, values := rand.New(rand.NewPCG(uint64(seed), 0)), make([]float32, count)
	for i := range values {
		values[i] = float32(random.NormFloat64() * deviation)
	}
	return values
}

// File returns the tensors as a safetensors file.
func (ts Tensors) File(t testing.TB) []byte {
	t.Helper()
	var infos []safetensors.Info
	for name, tensor := range ts {
		infos = append(infos, safetensors.Info{Name: name, DType: tensor.DType, Shape: tensor.Shape})
	}
	var file bytes.Buffer
	data := func(info safetensors.Info) []byte { return ts[info.Name].Data }
	if err := safetensors.Write(&file, infos, data); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

// Folder writes files, by name, into a new folder.
func Folder(t testing.TB, files map[string][]byte) string {
	t.Helper()
	dir := t.TempDir()
	for name, data := range files {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// Write makes a model folder of one shard.
func (ts Tensors) Write(t testing.TB, config string) string {
	t.Helper()
	return Folder(t, map[string][]byte{"config.json": []byte(config), "model.safetensors": ts.File(t)})
}

// Open opens a model until the test ends.
func Open(t testing.TB, dir string) *codec.Model {
	t.Helper()
	model, err := reader.OpenPath(t.Context(), storage.Any{}, dir)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { model.Close() })
	return model
}

// Values decodes all of a weight.
func Values(t testing.TB, model *codec.Model, name string) []float32 {
	t.Helper()
	weight, found := model.Weight(name)
	if !found {
		t.Fatalf("the model has no weight %s", name)
	}
	decoder, err := weight.Decoder()
	if err != nil {
		t.Fatal(err)
	}
	values := make([]float32, weight.Elements())
	decoder.Decode(quant.Fast, values, 0)
	return values
}

// SameBits stops the test unless the values are equal bit for bit.
func SameBits(t testing.TB, got, want []float32) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("got %d values, want %d", len(got), len(want))
	}
	for i := range got {
		if math.Float32bits(got[i]) != math.Float32bits(want[i]) {
			t.Fatalf("element %d is %v, want %v", i, got[i], want[i])
		}
	}
}

// E4M3 is the value of a code that is not NaN.
func E4M3(code byte) float32 {
	exponent, fraction := int(code>>3&15), float64(code&7)/8
	value := math.Ldexp(1+fraction, exponent-7)
	if exponent == 0 {
		value = math.Ldexp(fraction, -6)
	}
	return float32(math.Copysign(value, float64(int8(code))))
}
