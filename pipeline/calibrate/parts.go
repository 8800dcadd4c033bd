package calibrate

import (
	"math"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

const (
	// overhang is how far beyond the largest weight a point of its grid may lie, with a margin.
	overhang = 1.25
)

// part is one weight of a block's unit.
type part struct {
	plan.Entry
	source *codec.Weight
	// weight reads the source, a vector as one column. Its Divisors, and the scales
	// of its columns, are what is folded into it.
	weight    round.Weight
	scales    []float32
	quantized bool
	// norm is set for the weight of a norm that produces an input.
	norm model.Norm
	// grid is what a quantized weight is rounded to.
	grid codec.Grid
	// dtype is the one in which the stored values must be finite, and largest is the source's greatest magnitude.
	dtype   tensor.DType
	largest float64

	// stored holds the bytes of the weight's tensors, and checksum is that of the values that they are meant to hold.
	stored   [][]byte
	checksum uint64
	// These describe a quantized weight's rounding.
	heldOut round.HeldOut
	errors  round.Errors
	kept    round.Stages

	// trained is set for a matrix that tuning trains, and values for a dense weight. isTuned says that tuning changed either.
	trained *tune.Matrix
	values  []float32
	isTuned bool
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
		if format, isQuantized := b.Plan.FormatOf(p.Entry).(codec.Calibrated); isQuantized {
			p.quantized, p.grid = true, format.Grid(source)
			p.dtype = p.grid.Range
			b.toRound += int64(source.Elements())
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
		source.Release()
		if grid := b.Plan.Format().(codec.Calibrated).Grid(source); len(source.Shape) == 1 && grid.RangeAdvice != "" {
			p.dtype = grid.Range // loaders compute in it, so a folded norm or bias must fit it too
		}
		b.parts[source.Name] = p
	}
	for _, mapping := range b.model.Mappings(b.layer) {
		if norm := mapping.Norm; norm != nil && b.parts[norm.Weight] != nil {
			b.parts[norm.Weight].norm = *norm
		}
		for _, linear := range mapping.Consumers {
			if p := b.parts[linear.Module+codec.WeightSuffix]; p != nil {
				p.weight.KeepUnrounded = b.isTuned() && !isFrozen(linear)
			}
		}
	}
	return nil
}

func (p *part) refuseRange() error {
	switch {
	case math.IsNaN(p.largest) || math.IsInf(p.largest, 0):
		return p.source.Refuse("holds NaN or an infinity: the source is damaged")
	case p.grid.RangeAdvice != "" && p.source.DType != p.dtype:
		return p.source.Refuse("holds %g, too large for %s", p.largest, p.grid.RangeAdvice)
	}
	return p.source.Refuse("holds %g, too near the end of %v's range to be rounded; --skip keeps it dense", p.largest, p.dtype)
}

// reader lends a weight's rows to a device: in place if they are plain floats, and decoded otherwise.
func reader(dev *tensor.Device, weight *codec.Weight) (round.Weight, error) {
	rows := weight.Shape[0]
	columns := weight.Elements() / rows
	result := round.Weight{Outputs: rows, Inputs: columns}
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
		if p := b.parts[linear.Module+codec.WeightSuffix]; p != nil {
			consumers = append(consumers, p)
		}
	}
	return consumers
}
