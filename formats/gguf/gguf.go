// Package gguf reads and writes the headers of GGUF files, which llama.cpp runs: typed metadata, a list of tensors,
// and then their data. It knows only tensors of plain floats.
package gguf

import (
	"encoding/binary"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/requant-project/requant/formats/safetensors"
)

const (
	magic            = "GGUF"
	version          = 3
	defaultAlignment = 32
	maxAxes          = 4
	maxNameBytes     = 63
)

// Metadata maps each key to a bool, a string, a number of a fixed size such as a uint32, or a slice of one of those.
type Metadata map[string]any

// valueTypes holds the Go type of each of the format's type codes.
var valueTypes = []reflect.Type{
	reflect.TypeFor[uint8](), reflect.TypeFor[int8](), reflect.TypeFor[uint16](), reflect.TypeFor[int16](),
	reflect.TypeFor[uint32](), reflect.TypeFor[int32](), reflect.TypeFor[float32](), reflect.TypeFor[bool](),
	reflect.TypeFor[string](), arrayCode: nil,
	reflect.TypeFor[uint64](), reflect.TypeFor[int64](), reflect.TypeFor[float64](),
}

const arrayCode = 9

// tensorCodes holds ggml's code for each type of plain floats.
var tensorCodes = map[safetensors.DType]uint32{safetensors.F32: 0, safetensors.F16: 1, safetensors.BF16: 30}

// Tensor is a tensor to write. Its shape is row-major, as in PyTorch, and its bytes are those of Data in order.
type Tensor struct {
	safetensors.Info
	Data [][]byte
}

// Assemble returns the bytes of a file, as slices that share the tensors' memory.
func Assemble(metadata Metadata, tensors []Tensor) ([][]byte, error) {
	header := appendValues([]byte(magic), uint32(version), uint64(len(tensors)), uint64(len(metadata)))
	for _, key := range slices.Sorted(maps.Keys(metadata)) {
		header = appendPair(header, key, metadata[key])
	}
	var data [][]byte
	var offset int64
	for _, tensor := range tensors {
		code, isFloat := tensorCodes[tensor.DType]
		if !isFloat || len(tensor.Shape) > maxAxes || len(tensor.Name) > maxNameBytes {
			return nil, fmt.Errorf("GGUF cannot hold the tensor %s, which is %s %v", tensor.Name, tensor.DType, tensor.Shape)
		}
		header = appendValues(header, tensor.Name, uint32(len(tensor.Shape)))
		for _, length := range slices.Backward(tensor.Shape) {
			header = appendValues(header, uint64(length))
		}
		header = appendValues(header, code, uint64(offset))
		data = append(data, tensor.Data...)
		data = append(data, make([]byte, padding(tensor.Bytes(), defaultAlignment)))
		offset += tensor.Bytes() + padding(tensor.Bytes(), defaultAlignment)
	}
	return slices.Insert(data, 0, header, make([]byte, padding(int64(len(header)), defaultAlignment))), nil
}

// padding is the number of bytes from an offset to the next multiple of an alignment, which is a power of two.
func padding(offset, alignment int64) int64 { return -offset & (alignment - 1) }

func appendPair(header []byte, key string, value any) []byte {
	codeOf := func(kind reflect.Type) uint32 { return uint32(slices.Index(valueTypes, kind)) }
	items := reflect.ValueOf(value)
	if items.Kind() != reflect.Slice {
		return appendValues(header, key, codeOf(items.Type()), value)
	}
	header = appendValues(header, key, uint32(arrayCode), codeOf(items.Type().Elem()), uint64(items.Len()))
	for _, item := range items.Seq2() {
		header = appendValues(header, item.Interface())
	}
	return header
}

func appendValues(header []byte, values ...any) []byte {
	for _, value := range values {
		if text, isText := value.(string); isText {
			header = binary.LittleEndian.AppendUint64(header, uint64(len(text)))
			header = append(header, text...)
			continue
		}
		var err error
		if header, err = binary.Append(header, binary.LittleEndian, value); err != nil {
			panic(err) // Metadata allows no such value
		}
	}
	return header
}
