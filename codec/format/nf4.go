package format

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// NameNF4 is the Format of bitsandbytes' 4-bit NormalFloat weights.
const NameNF4 = "nf4"

// The suffixes of an NF4 weight's companion tensors.
const (
	nf4State          = ".quant_state.bitsandbytes__nf4"
	nf4Absmax         = ".absmax"
	nf4Codebook       = ".quant_map"
	nf4NestedAbsmax   = ".nested_absmax"
	nf4NestedCodebook = ".nested_quant_map"
)

const maxStateBytes = 4096

// nf4Storage is the JSON state of an NF4 weight. Its parts are in the order of NF4.Tensors.
type nf4Storage struct {
	QuantType       string  `json:"quant_type"`
	BlockSize       int     `json:"blocksize"`
	DType           string  `json:"dtype"`
	Shape           []int   `json:"shape"`
	NestedBlockSize int     `json:"nested_blocksize"`
	NestedDType     string  `json:"nested_dtype"`
	NestedOffset    float32 `json:"nested_offset"`
}

func findNF4(codes *safetensors.Tensor, parts *claims, _ quantization) (*codec.Weight, error) {
	record, found := parts.Tensor(codes.Name + nf4State)
	if !found {
		return nil, nil
	}
	if record.Bytes() > maxStateBytes {
		return nil, codec.Refuse(record, "is %d bytes long, and no NF4 state is", record.Bytes())
	}
	defer record.Release() // states lie among the codes, so each maps pages of its own
	var state nf4Storage
	decoder := json.NewDecoder(bytes.NewReader(record.Copy()))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&state); err != nil {
		return nil, codec.Refuse(record, "is not an NF4 state: %v", err)
	}
	dtype, known := codec.TorchDType(state.DType)
	hasBlocks := state.BlockSize > 0 && state.NestedBlockSize >= 0
	if !known || state.QuantType != NameNF4 || !hasBlocks || !fillsNibbles(state.Shape, codes.Bytes()) {
		return nil, codec.Refuse(record, "does not describe %d bytes of NF4 codes: %q",
			codes.Bytes(), bytes.TrimSpace(record.Copy()))
	}
	weight := &codec.Weight{
		Name: codes.Name, Shape: state.Shape, DType: dtype, Format: NameNF4,
		Parts: []*safetensors.Tensor{codes}, Storage: state,
	}
	for _, want := range state.tables(codes.Name) {
		part, found := parts.Tensor(want.Name)
		if !found {
			return nil, codec.Refuse(codes, "is NF4, but no shard holds %s", want.Name)
		}
		if part.DType != want.DType || part.Elements() != want.Elements() {
			return nil, codec.Refuse(part, "is %s %v, and should be %s %v", part.DType, part.Shape, want.DType, want.Shape)
		}
		weight.Parts = append(weight.Parts, part)
	}
	weight.Parts = append(weight.Parts, record)
	for _, part := range weight.Parts[1:] {
		if err := parts.claim(codes, part); err != nil {
			return nil, err
		}
	}
	return weight, nil
}

// fillsNibbles reports whether a shape's elements, two to a byte, take size bytes.
func fillsNibbles(shape []int, size int64) bool {
	elements := int64(1)
	for _, length := range shape {
		if length < 1 || int64(length) > 2*size/elements {
			return false
		}
		elements *= int64(length)
	}
	return (elements+1)/2 == size
}

// tables lists the tensors between the codes and the state.
func (s nf4Storage) tables(weight string) []safetensors.Info {
	vector := func(suffix string, dtype safetensors.DType, length int) safetensors.Info {
		return safetensors.Info{Name: weight + suffix, DType: dtype, Shape: []int{length}}
	}
	blocks := ceilDiv(safetensors.Info{Shape: s.Shape}.Elements(), s.BlockSize)
	if s.NestedBlockSize == 0 {
		return []safetensors.Info{vector(nf4Absmax, safetensors.F32, blocks), vector(nf4Codebook, safetensors.F32, 16)}
	}
	return []safetensors.Info{
		vector(nf4Absmax, safetensors.U8, blocks),
		vector(nf4Codebook, safetensors.F32, 16),
		vector(nf4NestedAbsmax, safetensors.F32, ceilDiv(blocks, s.NestedBlockSize)),
		vector(nf4NestedCodebook, safetensors.F32, 256),
	}
}

func ceilDiv(a, b int) int { return a/b + min(a%b, 1) }

// record renders the state as bitsandbytes does. The offset is known only after
// encoding, so spaces pad it to a fixed width, and every tensor's place is known before.
func (s nf4Storage) record() []byte {
	const offsetWidth = len("1.2345678901234567e-308")
	text := fmt.Sprintf(`{"quant_type": "nf4", "blocksize": %d, "dtype": %q, "shape": [%d, %d]`,
		s.BlockSize, s.DType, s.Shape[0], s.Shape[1])
	if s.NestedBlockSize == 0 {
		return []byte(text + "}")
	}
	offset := strconv.FormatFloat(float64(s.NestedOffset), 'g', -1, 64)
	return fmt.Appendf(nil, `%s, "nested_blocksize": %d, "nested_dtype": "float32", "nested_offset": %-*s`,
		text, s.NestedBlockSize, offsetWidth+1, offset+"}")
}

func (s nf4Storage) load(w *codec.Weight) (*quant.NF4, error) {
	var tables [][]float32
	for _, part := range w.Parts[2 : len(w.Parts)-1] {
		table, err := readFloats(part)
		if err != nil {
			return nil, err
		}
		tables = append(tables, table)
	}
	codes := &quant.NF4{
		Dims: w.Shape, Rounding: w.DType, BlockSize: s.BlockSize,
		Codes: w.Codes(), Absmax: w.Parts[1].Data(), Codebook: tables[0],
	}
	if s.NestedBlockSize > 0 {
		codes.Nested = &quant.Nested{
			BlockSize: s.NestedBlockSize, Absmax: tables[1], Codebook: tables[2], Offset: s.NestedOffset,
		}
	}
	if err := codes.Validate(); err != nil {
		return nil, w.Refuse("is not sound NF4: %v", err)
	}
	return codes, nil
}

func (nf4Storage) Traits() codec.Traits {
	// Double quantization distorts a weak row's size, which must not be taken for a fold.
	return codec.Traits{Bits: 4, Limits: fourBitLimits, NoFolds: true, Method: "bitsandbytes"}
}

func (s nf4Storage) Packed(w *codec.Weight) (tensor.Packed, error) { return s.load(w) }

func (s nf4Storage) Decoder(w *codec.Weight) (codec.Decoder, error) {
	codes, err := s.load(w)
	return nf4Decoder{codes}, err
}

type nf4Decoder struct{ codes *quant.NF4 }

func (d nf4Decoder) Decode(k quant.Kernels, dst []float32, first int) {
	d.codes.DecodeWith(k, dst, first)
}

func (d nf4Decoder) Check(k quant.Kernels, source, decoded []float32, first int) (quant.Error, int) {
	k.Round(source, d.codes.Rounding)
	return d.codes.Check(k, source, decoded, first)
}

// ScaleStep implements codec.CoarseScales. It is 0 without double quantization.
func (d nf4Decoder) ScaleStep(element int) float64 {
	const widestGap = 1.0 / 64
	nested := d.codes.Nested
	if nested == nil {
		return 0
	}
	return widestGap * float64(nested.Absmax[element/d.codes.BlockSize/nested.BlockSize])
}

// NF4 stores a matrix in bitsandbytes' 4-bit layout.
type NF4 struct{ DoubleQuant bool }

// Name implements codec.Format.
func (NF4) Name() string { return NameNF4 }

// Range implements codec.Streamed.
func (NF4) Range(w *codec.Weight) tensor.DType { return codec.AtMostF32(w.DType) }

func (n NF4) state(w *codec.Weight) nf4Storage {
	state := nf4Storage{BlockSize: quant.NF4BlockSize, DType: codec.TorchName(n.Range(w)), Shape: w.Shape}
	if n.DoubleQuant {
		state.NestedBlockSize = quant.NestedBlockSize
	}
	return state
}

// Tensors implements codec.Format.
func (n NF4) Tensors(w *codec.Weight) []safetensors.Info {
	state := n.state(w)
	codes := safetensors.Info{Name: w.Name, DType: safetensors.U8, Shape: []int{ceilDiv(w.Elements(), 2), 1}}
	record := safetensors.Info{Name: w.Name + nf4State, DType: safetensors.U8, Shape: []int{len(state.record())}}
	return slices.Concat([]safetensors.Info{codes}, state.tables(w.Name), []safetensors.Info{record})
}

// NewEncoder implements codec.Streamed.
func (n NF4) NewEncoder(w *codec.Weight) codec.Encoder {
	absmax := make([]float32, ceilDiv(w.Elements(), quant.NF4BlockSize))
	encoder := &nf4Encoder{state: n.state(w), rounding: n.Range(w), absmax: absmax}
	if !w.IsPacked() {
		encoder.rounding = tensor.F32
	}
	return encoder
}

type nf4Encoder struct {
	state nf4Storage
	// rounding takes FP8 through the model's dtype, so that FP8 to NF4 equals FP8 to BF16 to NF4.
	rounding tensor.DType
	absmax   []float32
}

func (*nf4Encoder) Offset(element int) int { return (element + 1) / 2 }

func (e *nf4Encoder) Encode(k quant.Kernels, dst []byte, values []float32, first int) {
	k.Round(values, e.rounding)
	k.EncodeNF4(dst, e.absmax[first/quant.NF4BlockSize:ceilDiv(first+len(values), quant.NF4BlockSize)], values)
}

// Grid implements codec.Calibrated.
func (n NF4) Grid(w *codec.Weight) codec.Grid {
	levels := round.Format{GroupSize: quant.NF4BlockSize, DType: tensor.F32, Levels: (*tensor.Levels)(quant.NF4Codebook())}
	if n.DoubleQuant {
		levels.Store = func(draft []float32) round.StepRounder { return quant.NewNested(draft).Round }
	}
	return codec.Grid{Format: levels, Range: n.Range(w), Decoded: n.Range(w)}
}

// Pack implements codec.Calibrated. The steps are the blocks' absmax, and there are no zero points.
func (n NF4) Pack(w *codec.Weight, codes round.Codes) [][]byte {
	pairs := make([]byte, len(codes.Codes)/2)
	for i := range pairs {
		pairs[i] = codes.Codes[2*i]<<4 | codes.Codes[2*i+1]
	}
	tables := &nf4Encoder{state: n.state(w), absmax: codes.Steps}
	return append([][]byte{pairs}, tables.finishWith(codes.DraftSteps())...)
}

func (e *nf4Encoder) Finish() [][]byte { return e.finishWith(e.absmax) }

// finishWith takes the absmax that fix the second level of double quantization.
func (e *nf4Encoder) finishWith(draft []float32) [][]byte {
	codebook := codec.FloatBytes(quant.NF4Codebook())
	if e.state.NestedBlockSize == 0 {
		return [][]byte{codec.FloatBytes(e.absmax), codebook, e.state.record()}
	}
	nested := quant.NewNested(draft)
	codes := nested.Encode(e.absmax)
	e.state.NestedOffset = nested.Offset
	return [][]byte{codes, codebook, codec.FloatBytes(nested.Absmax), codec.FloatBytes(nested.Codebook), e.state.record()}
}
