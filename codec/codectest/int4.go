package codectest

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/x448/float16"

	"github.com/requant-project/requant/formats/safetensors"
)

// Int4 is a matrix of 4-bit integers in plain form.
type Int4 struct {
	Rows, Columns, GroupSize int
	Codes, Zeros             []byte
	// Scales are exact in F16.
	Scales []float32
	// Group gives each column's group.
	Group []int
}

// RoundToInt4 quantizes each group to its range, widened to include zero.
func RoundToInt4(values []float32, rows, groupSize int) Int4 {
	m := Int4{Rows: rows, Columns: len(values) / rows, GroupSize: groupSize}
	for column := range m.Columns {
		m.Group = append(m.Group, column/groupSize)
	}
	for row := range slices.Chunk(values, m.Columns) {
		for group := range slices.Chunk(row, groupSize) {
			low, high := min(slices.Min(group), 0), max(slices.Max(group), 0)
			scale := float16.Fromfloat32(max(high-low, 1e-5) / 15).Float32()
			zero := min(math.Round(float64(-low/scale)), 15)
			m.Scales, m.Zeros = append(m.Scales, scale), append(m.Zeros, byte(zero))
			for _, value := range group {
				m.Codes = append(m.Codes, byte(min(max(math.Round(float64(value/scale))+zero, 0), 15)))
			}
		}
	}
	return m
}

func (m Int4) groups() int { return len(m.Scales) / m.Rows }

// Values decodes the matrix.
func (m Int4) Values() []float32 {
	values := make([]float32, len(m.Codes))
	for i, code := range m.Codes {
		group := i/m.Columns*m.groups() + m.Group[i%m.Columns]
		values[i] = (float32(code) - float32(m.Zeros[group])) * m.Scales[group]
	}
	return values
}

// words packs a matrix of words from what lies in each nibble, lowest first.
func words(rows, columns int, bias uint32, nibble func(row, column, n int) byte) Tensor {
	var data []byte
	for i := range rows * columns {
		var word uint32
		for n := range 8 {
			word |= uint32(nibble(i/columns, i%columns, n)) << (4 * n)
		}
		data = binary.LittleEndian.AppendUint32(data, word-bias)
	}
	return Tensor{safetensors.I32, []int{rows, columns}, data}
}

func (m Int4) code(row, column int) byte {
	if column >= m.Columns {
		return 0
	}
	return m.Codes[row*m.Columns+column]
}

func (m Int4) zero(row, group int) byte {
	if row >= m.Rows {
		return 0
	}
	return m.Zeros[row*m.groups()+group]
}

func (m Int4) scalesByGroup() Tensor {
	scales := make([]float32, len(m.Scales))
	for i := range scales {
		scales[i] = m.Scales[i%m.Rows*m.groups()+i/m.Rows]
	}
	return Floats(safetensors.F16, scales, m.groups(), m.Rows)
}

// Int4Layout is a way to store an Int4 as a module's tensors.
type Int4Layout struct {
	// Quantization is the quantization_config, with a verb for the group size.
	Quantization string
	Store        func(m Int4, module string) Tensors
}

// Config returns a config.json of the given members, which end in a comma, and the layout's quantization.
func (l Int4Layout) Config(members string, groupSize int) string {
	return `{` + members + `"quantization_config": ` + fmt.Sprintf(l.Quantization, groupSize) + `}`
}

// The layouts.
var (
	GEMM = Int4Layout{`{"quant_method": "awq", "bits": 4,
		"version": "GEMM", "group_size": %d}`, func(m Int4, module string) Tensors {
		order := []int{0, 2, 4, 6, 1, 3, 5, 7}
		return Tensors{
			module + ".qweight": words(m.Columns, m.Rows/8, 0, func(k, j, n int) byte { return m.code(8*j+order[n], k) }),
			module + ".qzeros":  words(m.groups(), m.Rows/8, 0, func(g, j, n int) byte { return m.zero(8*j+order[n], g) }),
			module + ".scales":  m.scalesByGroup(),
		}
	}}
	GPTQ   = Int4Layout{`{"quant_method": "gptq", "bits": 4, "group_size": %d}`, gptq(0x11111111)}
	GPTQV2 = Int4Layout{`{"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2", "group_size": %d}`, gptq(0)}
	Packed = Int4Layout{
		`{"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": {"weights":
			{"type": "int", "num_bits": 4, "symmetric": false, "group_size": %d}}}}`,
		func(m Int4, module string) Tensors {
			tensors := Tensors{
				module + ".weight_packed": words(m.Rows, (m.Columns+7)/8, 0,
					func(row, j, n int) byte { return m.code(row, 8*j+n) }),
				module + ".weight_zero_point": words((m.Rows+7)/8, m.groups(), 0,
					func(j, g, n int) byte { return m.zero(8*j+n, g) }),
				module + ".weight_scale": Floats(safetensors.F16, m.Scales, m.Rows, m.groups()),
				module + ".weight_shape": Integers(safetensors.I64, m.Rows, m.Columns),
			}
			if !slices.IsSorted(m.Group) {
				tensors[module+".weight_g_idx"] = Integers(safetensors.I32, m.Group...)
			}
			return tensors
		},
	}
)

func gptq(zeroBias uint32) func(Int4, string) Tensors {
	return func(m Int4, module string) Tensors {
		return Tensors{
			module + ".qweight": words(m.Columns/8, m.Rows, 0, func(j, row, n int) byte { return m.code(row, 8*j+n) }),
			module + ".qzeros":  words(m.groups(), m.Rows/8, zeroBias, func(g, j, n int) byte { return m.zero(8*j+n, g) }),
			module + ".scales":  m.scalesByGroup(),
			module + ".g_idx":   Integers(safetensors.I32, m.Group...),
		}
	}
}
