package calibrate

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/awq"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

const (
	weightSuffix = ".weight"
	biasSuffix   = ".bias"
	// overhang is how far beyond the largest weight a point of its grid may lie, with a margin.
	overhang = 1.25
)

// part is one weight of a block's unit.
type part struct {
	plan.Entry
	source *codec.Weight
	// weight reads the source, a vector as one column. Its Divisors, and the scales
	// of its columns, are what is folded into it.
	weight    awq.Weight
	scales    []float32
	quantized bool
	// dtype is the one in which the stored values must be finite, and largest is the source's greatest magnitude.
	dtype   tensor.DType
	largest float64

	// stored holds the bytes of the weight's tensors, and checksum is that of the values that they are meant to hold.
	stored   [][]byte
	checksum uint64
	// These describe a quantized weight's rounding.
	probe  awq.Probe
	errors awq.Errors
	kept   awq.Stages
}

func limitOf(dtype tensor.DType) float64 {
	if dtype == tensor.F16 {
		return 65504
	}
	return 1e30 // products must still fit F32
}

// survey lists the unit's weights, and refuses any that no rounding could store.
func (b *block) survey() error {
	b.parts = map[string]*part{}
	for i, source := range b.Weights(b.task.Index) {
		p := &part{Entry: b.Plan.Units[b.task.Index].Weights[i], source: source, dtype: source.DType}
		if p.quantized = p.To == b.layout.Format(); p.quantized {
			p.dtype, b.toRound = b.layout.ScaleDType(source), b.toRound+int64(source.Elements())
		}
		var err error
		if p.weight, err = reader(b.dev, source); err != nil {
			return err
		}
		if p.largest, err = p.weight.Largest(b.ctx, b.dev); err != nil {
			return err
		}
		if p.quantized && !(p.largest*overhang <= limitOf(p.dtype)) || !(p.largest <= math.MaxFloat32) {
			return p.refuseRange()
		}
		if source.Release(); len(source.Shape) == 1 && b.layout.ScaleDType(source) == tensor.F16 {
			p.dtype = tensor.F16 // loaders of F16 scales compute in F16
		}
		b.parts[source.Name] = p
	}
	return nil
}

func (p *part) refuseRange() error {
	switch {
	case math.IsNaN(p.largest) || math.IsInf(p.largest, 0):
		return p.source.Refuse("holds NaN or an infinity: the source is damaged")
	case p.dtype == tensor.F16 && p.source.DType != tensor.F16:
		return p.source.Refuse("holds %g, too large for the F16 of the gemm layout; --layout compressed-tensors has the range", p.largest)
	}
	return p.source.Refuse("holds %g, too near the end of %v's range to be rounded; --skip keeps it dense", p.largest, p.dtype)
}

// reader lends a weight's rows to a device: in place if they are plain floats, and decoded otherwise.
func reader(dev *tensor.Device, weight *codec.Weight) (awq.Weight, error) {
	rows := weight.Shape[0]
	columns := weight.Elements() / rows
	result := awq.Weight{Outputs: rows, Inputs: columns}
	if data, isDense := weight.Dense(); isDense && weight.DType != tensor.F64 {
		size := len(data) / rows
		result.Rows = func(first, count int) *tensor.Tensor {
			borrowed := dev.Borrow(data[first*size:][:count*size], weight.DType, count, columns)
			defer borrowed.Free()
			return borrowed.Cast(tensor.F32)
		}
		return result, nil
	}
	decoder, err := weight.Decoder()
	result.Rows = func(first, count int) *tensor.Tensor {
		values := make([]float32, count*columns)
		decoder.Decode(quant.Fast, values, first*columns)
		return tensor.FromSlice(dev, values, count, columns)
	}
	return result, err
}

// quantizedOf returns the consumers of an input that are quantized.
func (b *block) quantizedOf(mapping model.Mapping) (consumers []*part) {
	for _, linear := range mapping.Consumers {
		if p := b.parts[linear.Module+weightSuffix]; p != nil {
			consumers = append(consumers, p)
		}
	}
	return consumers
}

// accept packs a result. A block waits in memory as 4-bit codes, since shared scales may yet be withdrawn.
func (b *block) accept(p *part, result awq.Result) (err error) {
	defer p.source.Release()
	if p.stored == nil {
		b.rounded += int64(p.source.Elements())
		b.progress.Part(1, 2)(b.rounded, b.toRound)
	}
	codes, size := result.Codes, b.layout.GroupSize
	p.errors, p.kept, p.stored = result.Errors, result.Kept, b.Plan.EncodingOf(p.Entry).(codec.Packer).Pack(p.source, codes.Codes, codes.Steps, codes.Zeros)
	p.checksum, err = checksum(b.ctx, len(codes.Codes), func(dst []float32, first int) {
		for at := 0; at < len(dst); at += size {
			step, zero := codes.Steps[(first+at)/size], int32(codes.Zeros[(first+at)/size])
			values := dst[at : at+size]
			for i, code := range codes.Codes[first+at:][:len(values)] {
				values[i] = float32(int32(code)-zero) * step
			}
		}
	})
	return err
}

// encodeDense folds a norm, a bias or a router.
func (b *block) encodeDense(p *part) error {
	return b.dev.Scope(func() (err error) {
		values := p.weight.Folded(b.dev, p.scales).Float32s()
		quant.Fast.Round(values, p.source.DType)
		p.stored = [][]byte{make([]byte, len(values)*p.source.DType.Size())}
		quant.Fast.Narrow(p.stored[0], values, p.source.DType)
		p.checksum, err = checksum(b.ctx, len(values), func(dst []float32, first int) { copy(dst, values[first:]) })
		return err
	})
}

// write saves the block's figures, and fills the shard from its start to its end, as object stores need.
func (b *block) write() error {
	data := map[string][]byte{}
	for _, p := range b.parts {
		if !p.quantized {
			if err := b.encodeDense(p); err != nil {
				return err
			}
		}
		for i, info := range b.Plan.Tensors(p.source, p.Entry) {
			data[info.Name] = p.stored[i]
		}
		p.stored = nil
	}
	layout, err := safetensors.NewLayout(b.Tensors(b.task.Index))
	if err != nil {
		return err
	}
	byOffset := func(x, y string) int { return cmp.Compare(layout.Offsets[x], layout.Offsets[y]) }
	for _, name := range slices.SortedFunc(maps.Keys(data), byOffset) {
		if err := b.attempt.WriteTensor(name, 0, data[name]); err != nil {
			return err
		}
	}
	figures, err := json.Marshal(b.figures())
	if err != nil {
		return err
	}
	return storage.WriteFile(b.ctx, b.Store, b.attempt.Path(validate.CalibrationExtension), figures)
}
