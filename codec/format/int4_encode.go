package format

import (
	"cmp"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// Int4 stores a matrix as 4-bit integers with a scale and a zero point for each group, in either layout of AWQ.
type Int4 struct {
	// Layout is job.LayoutGEMM or job.LayoutCompressedTensors.
	Layout    string
	GroupSize int
	// Symmetric fixes every zero point at 8, so that none is stored. Only compressed-tensors has that.
	Symmetric bool
}

func (e Int4) isGEMM() bool { return e.Layout == job.LayoutGEMM }

// Name implements codec.Format.
func (e Int4) Name() string {
	if e.isGEMM() {
		return NameGEMM
	}
	return NamePackedInt4
}

// Fits reports whether the layout can store a matrix of a shape. The other methods assume that it can.
func (e Int4) Fits(shape []int) bool {
	isMatrix := len(shape) == 2 && shape[0] > 0 && shape[1] > 0
	return isMatrix && shape[1]%e.GroupSize == 0 && (!e.isGEMM() || shape[0]%codesPerWord == 0)
}

// ScaleDType is the type in which a weight's scales are stored, and to which it decodes.
func (e Int4) ScaleDType(w *codec.Weight) tensor.DType {
	if e.isGEMM() {
		return tensor.F16
	}
	return codec.AtMostF32(w.DType)
}

// Tensors implements codec.Format: codes, scales, zero points and, in compressed-tensors, the shape.
func (e Int4) Tensors(w *codec.Weight) []safetensors.Info {
	info := func(suffix string, dtype safetensors.DType, shape ...int) safetensors.Info {
		return safetensors.Info{Name: strings.TrimSuffix(w.Name, codec.WeightSuffix) + suffix, DType: dtype, Shape: shape}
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
	tensors := []safetensors.Info{
		info(packedCodes, safetensors.I32, rows, columns/codesPerWord),
		info(packedScales, scale, rows, groups),
	}
	tensors[0].Name = cmp.Or(w.CodesName, tensors[0].Name)
	if !e.Symmetric {
		tensors = append(tensors, info(packedZeros, safetensors.I32, rowWords, groups))
	}
	return append(tensors, info(packedShape, safetensors.I64, 2))
}

// Grid implements codec.Calibrated.
func (e Int4) Grid(w *codec.Weight) codec.Grid {
	dtype := e.ScaleDType(w)
	levels := round.Format{GroupSize: e.GroupSize, DType: dtype, Symmetric: e.Symmetric}
	grid := codec.Grid{Format: levels, Range: dtype, Decoded: tensor.F32}
	if e.isGEMM() {
		grid.RangeAdvice = "the F16 of the gemm layout; --layout compressed-tensors has the range"
	}
	return grid
}

// Pack implements codec.Calibrated. Codes and zero points are 0 to 15. Scales are rounded to ScaleDType.
func (e Int4) Pack(w *codec.Weight, codes round.Codes) [][]byte {
	packed := quant.PackInt4(codes.Codes, w.Shape[0], w.Shape[1])
	if e.isGEMM() {
		packed = packed.Interleave(nil)
	}
	return append([][]byte{packed.Data}, e.packTables(w, codes.Steps, codes.Zeros)...)
}

func (e Int4) packTables(w *codec.Weight, scales []float32, zeros []byte) [][]byte {
	rows, groups, dtype := w.Shape[0], w.Shape[1]/e.GroupSize, e.ScaleDType(w)
	if e.isGEMM() {
		return [][]byte{codec.Narrowed(transposed(scales, groups), dtype), gemmZeros(rows, groups).pack(zeros)}
	}
	tables := [][]byte{codec.Narrowed(scales, dtype)}
	if !e.Symmetric {
		tables = append(tables, zeroWords{rows, groups, false, nibblesInOrder}.pack(zeros))
	}
	return append(tables, shapeRecord(w))
}

// int4Repacker moves a 4-bit integer weight into a layout, and keeps every code, scale and zero point.
type int4Repacker struct {
	tables [][]byte
	stored quant.Int4Codes
	isGEMM bool
}

// NewRepacker implements codec.Repacking, for a weight whose groups are in order and a multiple of the layout's.
// It refuses a scale that ScaleDType cannot hold.
func (e Int4) NewRepacker(w *codec.Weight) (codec.Repacker, error) {
	storage, isInt4 := w.Storage.(int4Storage)
	if !isInt4 {
		return nil, w.Refuse("is %s, and only 4-bit integers can be repacked", w.Format)
	}
	matrix, err := storage.load(w, tensor.F32)
	if err != nil {
		return nil, err
	}
	rounded := slices.Clone(matrix.Scales)
	quant.Fast.Round(rounded, e.ScaleDType(w))
	if bad := codec.FirstDifferent(matrix.Scales, rounded); bad >= 0 {
		return nil, codec.Refuse(storage.scales, "holds the scale %g, which the %s layout would have to round to %v; "+
			"to quantize afresh, convert the original model",
			matrix.Scales[bad], e.Layout, e.ScaleDType(w))
	}
	scales, zeros := make([]float32, 0, w.Elements()/e.GroupSize), make([]byte, 0, w.Elements()/e.GroupSize)
	for row := range w.Shape[0] {
		for column := 0; column < w.Shape[1]; column += e.GroupSize {
			group := row*matrix.GroupsPerRow() + column/matrix.GroupSize
			scales, zeros = append(scales, matrix.Scales[group]), append(zeros, matrix.Zeros[group])
		}
	}
	if e.Symmetric && !areSymmetric(zeros) {
		return nil, w.Refuse("has zero points other than %d, although the config says that it is symmetric", symmetricZero)
	}
	return &int4Repacker{e.packTables(w, scales, zeros), storage.stored(matrix), e.isGEMM()}, nil
}

func (r *int4Repacker) Tables() [][]byte { return r.tables }

func (r *int4Repacker) StripSize() int {
	if r.isGEMM {
		return quant.Int4Panel * r.stored.Rows
	}
	return quant.Int4Panel * r.stored.Columns
}

func (r *int4Repacker) Strip(buffer []byte, first int) (offset int, data []byte) {
	line, rows, columns := first/r.StripSize()*quant.Int4Panel, r.stored.Rows, r.stored.Columns
	if !r.isGEMM {
		return first / 2, r.stored.Window(quant.Fast, buffer, line, min(quant.Int4Panel, rows-line), 0, columns).Data
	}
	half := len(buffer) / 2
	byRows := r.stored.Window(quant.Fast, buffer[:half:half], 0, rows, line, min(quant.Int4Panel, columns-line))
	return first / 2, byRows.Interleave(buffer[half:]).Data
}
