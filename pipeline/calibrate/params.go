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

// overhang is how far beyond the largest weight a point of its grid may lie, with a margin.
const overhang = 1.25

// param is one weight of a block's unit: a matrix, a bias or a norm's weight.
type param struct {
	plan.Entry
	source *codec.Weight
	// dev is the device that works on the weight, and weight reads the source onto it, a vector as one column.
	dev    *tensor.Device
	weight round.Weight
	// Folding multiplies the columns by scales, and divides the rows by weight.Divisors. Either may be nil.
	scales    []float32
	quantized bool
	// norm is set for the weight of a norm that produces an input.
	norm model.Norm
	// grid is what a quantized weight is rounded to.
	grid codec.Grid
	// dtype is the one in which the stored values must be finite, and largest is the source's greatest magnitude.
	dtype   tensor.DType
	largest float64

	// stored holds the bytes of the weight's tensors, and checksum covers the values that they should decode to.
	stored   [][]byte
	checksum uint64
	// These describe a quantized weight's rounding.
	heldOut *tensor.Tensor
	errors  round.Errors
	kept    round.Stages

	// trained is set for a matrix that tuning trains, and values for a dense weight.
	trained *tune.Matrix
	values  []float32
	// isTuned says that tuning changed the weight.
	isTuned bool
}

func limitOf(dtype tensor.DType) float64 {
	if dtype == tensor.F16 {
		return 65504
	}
	return 1e30 // products must still fit F32
}

// loadParams lists the unit's weights, and refuses any that no rounding could store.
func (b *block) loadParams() error {
	b.params = map[string]*param{}
	for i, source := range b.Weights(b.task.Index) {
		p := &param{Entry: b.Plan.Units[b.task.Index].Weights[i], source: source, dev: b.dev, dtype: source.DType}
		if format, isQuantized := b.Plan.FormatOf(p.Entry).(codec.Calibrated); isQuantized {
			p.quantized, p.grid = true, format.Grid(source)
			p.dtype = p.grid.Range
			b.toRound += int64(source.Elements())
		} else if grid := b.Plan.Format().(codec.Calibrated).Grid(source); len(source.Shape) == 1 && grid.RangeAdvice != "" {
			p.dtype = grid.Range // loaders compute in it, so a folded norm or bias must fit it too
		}
		b.params[source.Name] = p
	}
	linears := map[*param]model.Linear{}
	for _, mapping := range b.mappings {
		for _, linear := range mapping.Consumers {
			if p := b.weightOf(linear); p != nil {
				p.dev, linears[p] = b.group[b.placement.rankOf(linear)], linear
			}
		}
	}
	err := b.eachParam(func(_ int, p *param) (err error) {
		defer p.source.Release()
		if p.weight, err = reader(p.dev, p.source); err != nil {
			return err
		}
		if linear, isLinear := linears[p]; isLinear {
			p.weight = preferKept(b.model.On(p.dev), linear, p.weight)
		}
		if p.largest, err = p.weight.Largest(b.ctx, p.dev); err != nil {
			return err
		}
		if p.quantized && !(p.largest*overhang <= limitOf(p.dtype)) || !(p.largest <= math.MaxFloat32) {
			return p.refuseRange()
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, mapping := range b.mappings {
		if norm := mapping.Norm; norm != nil && b.params[norm.Weight] != nil {
			b.params[norm.Weight].norm = *norm
		}
	}
	for _, linear := range trainedLinears(b.mappings) {
		if p := b.weightOf(linear); p != nil {
			p.weight.KeepUnrounded = b.isTuned()
		}
	}
	return nil
}

// eachParam visits the unit's weights, with their positions in it. The devices work at once, each on its own.
func (b *block) eachParam(visit func(index int, p *param) error) error {
	return b.eachDevice(func(dev *tensor.Device) error {
		entries, own := b.Plan.Units[b.task.Index].Weights, []int{}
		taskBytes := 0
		for i, entry := range entries {
			if p := b.params[entry.Name]; p.dev == dev {
				rows := p.source.Shape[0]
				own, taskBytes = append(own, i), max(taskBytes, int(round.WorkingMemory(p.source.Elements()/rows, rows, false)))
			}
		}
		return dev.Try(len(own), taskBytes, func(i int) error { return visit(own[i], b.params[entries[own[i]].Name]) })
	})
}

// release frees what the block keeps on its devices.
func (b *block) release() {
	b.freeWeights()
	for _, p := range b.params {
		p.heldOut.Free()
	}
}

func (p *param) refuseRange() error {
	switch {
	case math.IsNaN(p.largest) || math.IsInf(p.largest, 0):
		return p.source.Refuse("holds NaN or an infinity: the source is damaged")
	case p.grid.RangeAdvice != "" && p.source.DType != p.dtype:
		return p.source.Refuse("holds %g, too large for %s", p.largest, p.grid.RangeAdvice)
	}
	return p.source.Refuse("holds %g, too near the end of %v's range to be rounded; --skip keeps it dense",
		p.largest, p.dtype)
}

// reader gives a device a weight's rows: in place if they are plain floats, and decoded otherwise.
func reader(dev *tensor.Device, weight *codec.Weight) (round.Weight, error) {
	rows := weight.Shape[0]
	columns := weight.Elements() / rows
	result := round.Weight{Outputs: rows, Inputs: columns}
	if rowBytes, isDense := weight.DenseRows(); isDense && weight.DType != tensor.F64 {
		result.Rows = func(first, count int) *tensor.Tensor {
			borrowed := dev.Borrow(rowBytes(first, count), weight.DType, count, columns)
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

// preferKept reads a weight from the copy that the forward pass uses, if the model's device keeps that.
func preferKept(stored *model.Stored, linear model.Linear, weight round.Weight) round.Weight {
	upload := weight.Rows
	weight.Rows = func(first, count int) *tensor.Tensor {
		if rows := stored.KeptRows(linear, first, count); rows != nil {
			return rows
		}
		return upload(first, count)
	}
	return weight
}

// weightOf returns nil for a layer that stays as it is, and so is not in the unit.
func (b *block) weightOf(linear model.Linear) *param {
	return b.params[linear.Module+codec.WeightSuffix]
}

// quantizedOf returns the consumers of an input that are quantized.
func (b *block) quantizedOf(mapping model.Mapping) (consumers []*param) {
	for _, linear := range mapping.Consumers {
		if p := b.weightOf(linear); p != nil {
			consumers = append(consumers, p)
		}
	}
	return consumers
}
