package format

import (
	"encoding/binary"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// The Formats of 4-bit integer weights.
const (
	NameGEMM       = "awq-gemm"
	NameGPTQ       = "gptq"
	NamePackedInt4 = "int4-packed"
)

const (
	codesPerWord = 8
	// symmetricZero is the zero point of a format that stores none.
	symmetricZero = 8
)

// int4Storage is what the three 4-bit integer formats have in common.
type int4Storage struct {
	order     quant.Int4Order
	groupSize int
	// symmetric says that, according to the config, every zero point is 8.
	symmetric bool
	// scales are [rows, groups] beside codes that are ByRows, and [groups, rows] otherwise.
	scales *safetensors.Tensor
	zeros  zerosReader
	// groupIndex is nil if the format stores none.
	groupIndex *safetensors.Tensor
}

// zerosReader returns a weight's zero points as [rows, groups].
type zerosReader func() ([]byte, error)

func findInt4(codes *safetensors.Tensor, parts *claims, settings quantization) (*codec.Weight, error) {
	module, found := strings.CutSuffix(usualCodesName(codes.Name), settings.Int4.codesSuffix)
	if settings.Int4.find == nil || !found {
		return nil, nil
	}
	if codes.DType != safetensors.I32 || len(codes.Shape) != 2 || codes.Elements() == 0 {
		return nil, codec.Refuse(codes, "is %s %v, where a matrix of I32 belongs", codes.DType, codes.Shape)
	}
	c := &companions{claims: parts, module: module, parts: []*safetensors.Tensor{codes}}
	return settings.Int4.find(c, settings.Int4)
}

func (s int4Storage) Traits() codec.Traits {
	return codec.Traits{Bits: 4, GroupSize: s.groupSize, Limits: fourBitLimits, Unbounded: true, SpareBias: true}
}

// IsInt4 reports whether a weight holds 4-bit integers, in any layout.
func IsInt4(w *codec.Weight) bool {
	_, isInt4 := w.Storage.(int4Storage)
	return isInt4
}

// HasActOrder reports whether a weight's groups are in activation order, and so are not consecutive columns.
func HasActOrder(w *codec.Weight) bool {
	storage, isInt4 := w.Storage.(int4Storage)
	return isInt4 && storage.groups() != nil
}

// IsSymmetricInt4 reports whether a weight holds 4-bit integers whose config says that they need no zero points.
func IsSymmetricInt4(w *codec.Weight) bool {
	storage, isInt4 := w.Storage.(int4Storage)
	return isInt4 && storage.symmetric
}

// groups returns each column's group, or nil if groups are consecutive columns.
func (s int4Storage) groups() []int32 {
	if s.groupIndex == nil {
		return nil
	}
	groups, data := make([]int32, s.groupIndex.Elements()), s.groupIndex.Data()
	inOrder, unset := true, true // compressed-tensors fills an index that it never used with -1
	for column := range groups {
		groups[column] = int32(binary.LittleEndian.Uint32(data[4*column:]))
		inOrder, unset = inOrder && int(groups[column]) == column/s.groupSize, unset && groups[column] == -1
	}
	if inOrder || unset {
		return nil
	}
	return groups
}

// load returns the weight with its codes still in their stored order.
func (s int4Storage) load(w *codec.Weight, rounding tensor.DType) (*quant.Int4, error) {
	scales, err := readFloats(s.scales)
	if err != nil {
		return nil, err
	}
	if s.order != quant.ByRows {
		scales = transposed(scales, w.Shape[0])
	}
	matrix := &quant.Int4{
		Dims: w.Shape, Rounding: rounding, Codes: w.Codes(), GroupSize: s.groupSize, Scales: scales, Groups: s.groups(),
	}
	if matrix.Zeros, err = s.zeros(); err != nil {
		return nil, err
	}
	if err := matrix.Validate(); err != nil {
		return nil, w.Refuse("is not sound %s: %v", w.Format, err)
	}
	return matrix, nil
}

func (s int4Storage) stored(matrix *quant.Int4) quant.Int4Codes {
	return quant.Int4Codes{Order: s.order, Rows: matrix.Dims[0], Columns: matrix.Dims[1], Data: matrix.Codes}
}

func (s int4Storage) Packed(w *codec.Weight) (tensor.Packed, error) {
	matrix, err := s.load(w, w.DType)
	if err == nil && s.order != quant.ByRows {
		matrix.Codes = s.stored(matrix).Window(quant.Fast, nil, 0, w.Shape[0], 0, w.Shape[1]).Data
	}
	return matrix, err
}

func (s int4Storage) Decoder(w *codec.Weight) (codec.Decoder, error) {
	matrix, err := s.load(w, tensor.F32)
	if err != nil {
		return nil, err
	}
	if s.order == quant.ByRows {
		return int4Decoder{matrix.DecodeWith}, nil
	}
	return int4Decoder{(&panels{matrix: matrix, stored: s.stored(matrix)}).decode}, nil
}

// Span is empty for a transposed matrix, where any row touches every page.
func (s int4Storage) Span(w *codec.Weight, first, count int) (from, to int) {
	if s.order != quant.ByRows {
		return 0, 0
	}
	columns := w.Shape[1]
	offset := func(element int) int { return element/columns*quant.Int4RowBytes(columns) + element%columns/2 }
	return offset(first), offset(first+count-1) + 1
}

type int4Decoder struct {
	decode func(k quant.Kernels, dst []float32, first int)
}

func (d int4Decoder) Decode(k quant.Kernels, dst []float32, first int) { d.decode(k, dst, first) }

// Check only measures: clipping and error feedback leave no bound on a single element.
func (int4Decoder) Check(k quant.Kernels, source, decoded []float32, _ int) (quant.Error, int) {
	return k.Compare(source, decoded), k.FirstBeyond(decoded, tensor.F32)
}

// transposed turns a row-major matrix with a number of columns into one with that many rows.
func transposed[T any](values []T, columns int) []T {
	const band = 16 // columns at a time, so that what is read stays in the cache
	result, rows := make([]T, len(values)), len(values)/columns
	for from := 0; from < columns; from += band {
		for row := range rows {
			for i, value := range values[row*columns+from : row*columns+min(from+band, columns)] {
				result[(from+i)*rows+row] = value
			}
		}
	}
	return result
}

// zeroWords places the words of packed zero points, each of which serves one group of eight rows.
type zeroWords struct {
	rows, groups int
	// groupMajor says that the words are [groups, rows/8], and not [rows/8, groups].
	groupMajor bool
	// nibbleOf says where in its word each of the eight rows lies.
	nibbleOf [codesPerWord]int
}

var nibblesInOrder = [codesPerWord]int{0, 1, 2, 3, 4, 5, 6, 7}

// each visits every word with its offset, the index in [rows, groups] of its first zero point, and how many it holds.
func (z zeroWords) each(visit func(offset, index, count int)) {
	for row := 0; row < z.rows; row += codesPerWord {
		word, stride := row/codesPerWord*z.groups, 1
		if z.groupMajor {
			word, stride = row/codesPerWord, z.rows/codesPerWord
		}
		for group := range z.groups {
			visit(4*(word+group*stride), row*z.groups+group, min(codesPerWord, z.rows-row))
		}
	}
}

// unpack adds bias to each word first.
func (z zeroWords) unpack(data []byte, bias uint32) []byte {
	zeros := make([]byte, z.rows*z.groups)
	z.each(func(offset, index, count int) {
		word := binary.LittleEndian.Uint32(data[offset:]) + bias
		for row, nibble := range z.nibbleOf[:count] {
			zeros[index+row*z.groups] = byte(word >> (4 * nibble & 31) & 15)
		}
	})
	return zeros
}

func (z zeroWords) pack(zeros []byte) []byte {
	data := make([]byte, 4*ceilDiv(z.rows, codesPerWord)*z.groups)
	z.each(func(offset, index, count int) {
		var word uint32
		for row, nibble := range z.nibbleOf[:count] {
			word |= uint32(zeros[index+row*z.groups]) << (4 * nibble)
		}
		binary.LittleEndian.PutUint32(data[offset:], word)
	})
	return data
}
