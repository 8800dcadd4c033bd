package codec

import (
	"encoding/binary"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Int4 stores a matrix as 4-bit integers with a scale and a zero point for each group, in either layout of AWQ.
type Int4 struct {
	// Layout is job.LayoutGEMM or job.LayoutCompressedTensors.
	Layout    string
	GroupSize int
}

func (e Int4) isGEMM() bool { return e.Layout == job.LayoutGEMM }

// Format implements Encoding.
func (e Int4) Format() string {
	if e.isGEMM() {
		return FormatGEMM
	}
	return FormatPackedInt4
}

// Fits reports whether the layout can store a matrix of a shape. The other methods assume that it can.
func (e Int4) Fits(shape []int) bool {
	return len(shape) == 2 && shape[0] > 0 && shape[1] > 0 && shape[1]%e.GroupSize == 0 && (!e.isGEMM() || shape[0]%codesPerWord == 0)
}

// ScaleDType is the type in which a weight's scales are stored, and to which it decodes.
func (e Int4) ScaleDType(w *Weight) tensor.DType {
	if e.isGEMM() {
		return tensor.F16
	}
	return atMostF32(w.DType)
}

// Tensors implements Encoding: codes, scales, zero points and, in compressed-tensors, the shape.
func (e Int4) Tensors(w *Weight) []safetensors.Info {
	info := func(suffix string, dtype safetensors.DType, shape ...int) safetensors.Info {
		return safetensors.Info{Name: strings.TrimSuffix(w.Name, weightSuffix) + suffix, DType: dtype, Shape: shape}
	}
	rows, columns, scale := w.Shape[0], w.Shape[1], safetensors.DType(e.ScaleDType(w).String())
	groups, rowWords := columns/e.GroupSize, ceilDiv(rows, codesPerWord)
	if e.isGEMM() {
		return []safetensors.Info{
			info(transposedCodes, safetensors.I32, columns, rowWords),
			info(transposedScales, scale, groups, rows),
			info(transposedZeros, safetensors.I32, groups, rowWords),
		}
	}
	return []safetensors.Info{
		info(packedCodes, safetensors.I32, rows, columns/codesPerWord),
		info(packedScales, scale, rows, groups),
		info(packedZeros, safetensors.I32, rowWords, groups),
		info(packedShape, safetensors.I64, 2),
	}
}

// Config is the quantization_config of a model in which the given modules, named by their full paths, stay dense.
func (e Int4) Config(dense []string) any {
	if e.isGEMM() {
		return map[string]any{
			"quant_method": "awq", "bits": 4, "group_size": e.GroupSize, "zero_point": true, "version": "gemm", "modules_to_not_convert": dense,
		}
	}
	return compressedTensorsConfig("pack-quantized", dense, map[string]any{
		"weights": map[string]any{"num_bits": 4, "type": "int", "symmetric": false, "strategy": "group", "group_size": e.GroupSize},
	})
}

// compressedTensorsConfig applies one scheme to every linear module but the dense ones.
func compressedTensorsConfig(format string, dense []string, scheme map[string]any) any {
	scheme["targets"] = []string{"Linear"}
	if !slices.Contains(dense, "lm_head") { // even a tied head counts as a linear module
		dense = append(slices.Clip(dense), "lm_head")
	}
	return map[string]any{
		"quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed",
		"ignore": dense, "config_groups": map[string]any{"group_0": scheme},
	}
}

// Pack returns the bytes of a weight's Tensors, in order. codes is [outputs, inputs]; scales and zeros are
// [outputs, groups]. Codes and zero points are 0 to 15, one to a byte. Scales are rounded to ScaleDType.
func (e Int4) Pack(w *Weight, codes []byte, scales []float32, zeros []byte) [][]byte {
	packed := quant.PackInt4(codes, w.Shape[0], w.Shape[1])
	if e.isGEMM() {
		packed = packed.Interleave(nil)
	}
	return append([][]byte{packed.Data}, e.packTables(w, scales, zeros)...)
}

func (e Int4) packTables(w *Weight, scales []float32, zeros []byte) [][]byte {
	rows, groups, dtype := w.Shape[0], w.Shape[1]/e.GroupSize, e.ScaleDType(w)
	if e.isGEMM() {
		return [][]byte{narrowed(transposed(scales, groups), dtype), gemmZeros(rows, groups).pack(zeros)}
	}
	shape := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, uint64(rows)), uint64(w.Shape[1]))
	return [][]byte{narrowed(scales, dtype), zeroWords{rows, groups, false, nibblesInOrder}.pack(zeros), shape}
}

// Repacker moves a 4-bit integer weight into a layout, and keeps every code, scale and zero point.
type Repacker struct {
	// Tables are the bytes of the layout's Tensors after the first.
	Tables              [][]byte
	stored              quant.Int4Codes
	isGEMM, isSymmetric bool
}

// NewRepacker takes a weight whose groups are in order, and whose group size is a multiple of the layout's.
// It refuses a scale that ScaleDType cannot hold.
func (e Int4) NewRepacker(w *Weight) (*Repacker, error) {
	storage, isInt4 := w.storage.(int4Storage)
	if !isInt4 {
		return nil, w.Refuse("is %s, and only 4-bit integers can be repacked", w.Format)
	}
	matrix, err := storage.load(w, tensor.F32)
	if err != nil {
		return nil, err
	}
	rounded := slices.Clone(matrix.Scales)
	quant.Fast.Round(rounded, e.ScaleDType(w))
	if bad := FirstDifferent(matrix.Scales, rounded); bad >= 0 {
		return nil, refuse(storage.scales, "holds the scale %g, which the %s layout would have to round to %v; to quantize afresh, convert the original model",
			matrix.Scales[bad], e.Layout, e.ScaleDType(w))
	}
	scales, zeros := make([]float32, 0, w.Elements()/e.GroupSize), make([]byte, 0, w.Elements()/e.GroupSize)
	for row := range w.Shape[0] {
		for column := 0; column < w.Shape[1]; column += e.GroupSize {
			group := row*matrix.GroupsPerRow() + column/matrix.GroupSize
			scales, zeros = append(scales, matrix.Scales[group]), append(zeros, matrix.Zeros[group])
		}
	}
	return &Repacker{e.packTables(w, scales, zeros), storage.stored(matrix), e.isGEMM(), areSymmetric(zeros)}, nil
}

// StripSize is the number of codes in a strip: whole rows of the layout's first tensor.
func (r *Repacker) StripSize() int {
	if r.isGEMM {
		return quant.Int4Panel * r.stored.Rows
	}
	return quant.Int4Panel * r.stored.Columns
}

// Strip returns the bytes of the first tensor from code first on, a multiple of StripSize. It may use
// buffer, and is safe for concurrent use.
func (r *Repacker) Strip(buffer []byte, first int) []byte {
	line, rows, columns := first/r.StripSize()*quant.Int4Panel, r.stored.Rows, r.stored.Columns
	if !r.isGEMM {
		return r.stored.Window(quant.Fast, buffer, line, min(quant.Int4Panel, rows-line), 0, columns).Data
	}
	half := len(buffer) / 2
	return r.stored.Window(quant.Fast, buffer[:half:half], 0, rows, line, min(quant.Int4Panel, columns-line)).Interleave(buffer[half:]).Data
}
