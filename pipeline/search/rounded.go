package search

import (
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// roundedLinear is one of the baseline's packed layers, made to stand in the source's block.
type roundedLinear struct {
	weight *codec.Weight
	// inputFactors and outputFactors say what calibration has multiplied each channel by. They and bias may be nil.
	inputFactors, outputFactors, bias []float32
}

// Forward holds the weight only while it runs, since a block may have hundreds.
func (r *roundedLinear) Forward(x *tensor.Tensor) *tensor.Tensor {
	dev := x.Device()
	packed, err := r.weight.Packed()
	if err != nil {
		panic(&tensor.Error{Op: "rounded layer", Err: err})
	}
	defer r.weight.Release()
	borrowed := dev.BorrowPacked(packed)
	defer borrowed.Free()
	if r.inputFactors != nil {
		x = x.Mul(tensor.FromSlice(dev, r.inputFactors))
	}
	y := x.LinearPacked(borrowed)
	if r.outputFactors != nil {
		y = y.Div(tensor.FromSlice(dev, r.outputFactors))
	}
	if r.bias != nil {
		y = y.Add(tensor.FromSlice(dev, r.bias))
	}
	return y
}

// roundedLinears returns the layers that the baseline quantizes in a block, by module.
func (m *meter) roundedLinears(layer int) (map[string]*roundedLinear, error) {
	mappings, linears := m.source.Mappings(layer), map[string]*roundedLinear{}
	factors, err := m.foldedFactors(layer, mappings)
	if err != nil {
		return nil, err
	}
	for i, mapping := range mappings {
		for _, linear := range mapping.Consumers {
			_, weight := m.sides(linear.Module + codec.WeightSuffix)
			if !weight.IsPacked() {
				continue
			}
			rounded := &roundedLinear{weight: weight, inputFactors: factors[i]}
			if linear.Bias {
				bias, _ := m.sides(linear.Module + codec.BiasSuffix)
				if rounded.bias, err = validate.DecodeAll(bias); err != nil {
					return nil, err
				}
			}
			linears[linear.Module] = rounded
		}
		if mapping.Producer != nil && factors[i] != nil {
			linears[mapping.Producer.Module].outputFactors = factors[i]
		}
	}
	return linears, nil
}

// sides returns a weight that both models were found to have when they were opened.
func (m *meter) sides(name string) (source, baseline *codec.Weight) {
	source, _ = m.Source.Weight(name)
	baseline, _ = m.baseline.Weight(name)
	return source, baseline
}

// foldedFactors returns, for each of a block's inputs, how much larger its channels are in the baseline than in
// the source, or nil if they are not: AWQ folds scales into what produces an input, and tuning changes norms.
func (m *meter) foldedFactors(layer int, mappings []model.Mapping) ([][]float32, error) {
	factors := make([][]float32, len(mappings))
	if m.Plan.Calibration == nil {
		return factors, nil
	}
	isScaled := slices.Contains(m.Plan.Encoding.StagesOn(), job.StageScales)
	isPacked := func(linear model.Linear) bool {
		_, weight := m.sides(linear.Module + codec.WeightSuffix)
		return weight.IsPacked()
	}
	return remember(m, fmt.Sprint("factors-", layer), func() (_ [][]float32, err error) {
		inputFactors := map[string][]float32{}
		for i, mapping := range mappings {
			switch producer := mapping.Producer; {
			case mapping.Norm != nil:
				factors[i], err = m.normFactors(mapping.Norm)
			case producer != nil && isScaled && isPacked(*producer) && isPacked(mapping.Consumers[0]):
				source, baseline := m.sides(producer.Module + codec.WeightSuffix)
				factors[i], err = rowFactors(source, baseline, inputFactors[producer.Module])
			}
			if err != nil {
				return nil, err
			}
			for _, linear := range mapping.Consumers {
				inputFactors[linear.Module] = factors[i]
			}
		}
		return factors, nil
	})
}

// normFactors compares the gains of a norm in the two models.
func (m *meter) normFactors(norm *model.Norm) ([]float32, error) {
	source, baseline := m.sides(norm.Weight)
	before, err := validate.DecodeAll(source)
	if err != nil {
		return nil, err
	}
	factors, err := validate.DecodeAll(baseline)
	if err != nil || slices.Equal(before, factors) {
		return nil, err
	}
	for i, after := range factors {
		factors[i] = ratio(float64(after)+norm.Offset, float64(before[i])+norm.Offset)
	}
	return factors, nil
}

// rowFactors compares the lengths of two matrices' rows, which rounding to 4 bits changes by well under 1%.
// The baseline's columns have been divided by inputFactors.
func rowFactors(source, baseline *codec.Weight, inputFactors []float32) ([]float32, error) {
	before, err := rowLengths(source, inputFactors)
	if err != nil {
		return nil, err
	}
	after, err := rowLengths(baseline, nil)
	factors := make([]float32, len(after))
	for i := range after {
		factors[i] = ratio(after[i], before[i])
	}
	return factors, err
}

// rowLengths first divides each column by its divisor, if there are any.
func rowLengths(weight *codec.Weight, divisors []float32) ([]float64, error) {
	decoder, err := weight.Decoder()
	if err != nil {
		return nil, err
	}
	defer weight.Release()
	lengths, row := make([]float64, weight.Shape[0]), make([]float32, weight.Shape[1])
	for i := range lengths {
		decoder.Decode(quant.Fast, row, i*len(row))
		for column, divisor := range divisors {
			row[column] /= divisor
		}
		var squares float64
		for _, value := range row {
			squares += float64(value) * float64(value)
		}
		lengths[i] = math.Sqrt(squares)
	}
	return lengths, nil
}

// ratio is 1 for a dead channel, whose factor cannot be told and does not matter.
func ratio(after, before float64) float32 {
	if factor := float32(after / before); factor != 0 && math.Abs(float64(factor)) <= math.MaxFloat32 {
		return factor
	}
	return 1
}
