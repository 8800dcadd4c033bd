package calibrate

import (
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// fold is the weights that change when one input is scaled.
type fold struct {
	mapping model.Mapping
	// producers have their rows divided by the scales, and readers their columns multiplied.
	producers, readers []*param
	// gain is that of the producing norm, and nil if a linear layer produces the input.
	gain []float32
}

// foldOf reports false if an input's scales have nowhere to go, would change a layer that is
// to stay as it is, or could take a weight out of its dtype's range.
func (b *block) foldOf(mapping model.Mapping) (f fold, canFold bool) {
	f.mapping = mapping
	if !mapping.Foldable() {
		return f, false
	}
	if mapping.Norm != nil {
		f.producers = append(f.producers, b.params[mapping.Norm.Weight])
	} else {
		f.producers = append(f.producers, b.weightOf(*mapping.Producer))
		if mapping.Producer.Bias {
			f.producers = append(f.producers, b.params[mapping.Producer.Module+codec.BiasSuffix])
		}
	}
	for _, linear := range slices.Concat(mapping.Consumers, mapping.Routers) {
		f.readers = append(f.readers, b.weightOf(linear))
	}
	cannotScale := func(p *param) bool { return p == nil || !p.hasHeadroom() }
	if slices.ContainsFunc(slices.Concat(f.producers, f.readers), cannotScale) {
		return f, false
	}
	if mapping.Norm != nil {
		f.gain = f.producers[0].sourceGain().Float32s()
	}
	return f, true
}

const smallestNormalF16 = 0x1p-14

// hasHeadroom reports whether the weight can take the largest scales, on both axes if it is a matrix, without
// overflowing and without making its steps subnormal in F16.
func (p *param) hasHeadroom() bool {
	if p.quantized && p.dtype == tensor.F16 && p.largest/round.MaxScale < smallestNormalF16 {
		return false
	}
	return (p.largest+p.norm.Offset)*overhang*math.Pow(round.MaxScale, float64(len(p.source.Shape))) <= limitOf(p.dtype)
}

// representable adjusts the scales so that the folded norm is exact in its dtype, and rounding it costs nothing.
func (f fold) representable(scales []float32) []float32 {
	if f.gain == nil {
		return scales
	}
	norm, heads := f.producers[0], len(scales)/len(f.gain)
	scales = meanOverHeads(scales, heads)
	offset, stored := float32(norm.norm.Offset), make([]float32, len(scales))
	for i, scale := range scales {
		stored[i] = f.gain[i]/scale - offset
	}
	quant.Fast.Round(stored, norm.source.DType)
	for i, gain := range f.gain {
		folded := stored[i] + offset
		if size := math.Abs(float64(folded)); size == 0 || norm.dtype == tensor.F16 && size < smallestNormalF16 {
			scales[i] = 1
		} else {
			scales[i] = gain / folded
		}
	}
	return slices.Repeat(scales, heads)
}

// meanOverHeads returns each channel's geometric mean, for a norm that several heads share.
func meanOverHeads(scales []float32, heads int) []float32 {
	means := make([]float32, len(scales)/heads)
	for i := range means {
		mean := 1.0
		for head := range heads {
			mean *= math.Pow(float64(scales[head*len(means)+i]), 1/float64(heads))
		}
		means[i] = float32(mean)
	}
	return means
}

func (f fold) apply(scales []float32) {
	for _, p := range f.producers {
		p.weight.Divisors = f.mapping.Divisors(scales)
	}
	for _, p := range f.readers {
		p.scales = scales
	}
}

// effective returns what a param's stored values multiply by: a norm's gain, or any other weight as it is.
func (p *param) effective(stored round.Weight) round.Weight {
	rows := stored.Rows
	stored.Rows = func(first, count int) *tensor.Tensor { return p.norm.Gain(rows(first, count)) }
	return stored
}

// sourceGain returns what a norm of the source multiplies by.
func (p *param) sourceGain() *tensor.Tensor { return p.norm.Gain(p.weight.Rows(0, p.weight.Outputs)) }

// folded returns the values to store for a dense part, with the scales folded in.
func (p *param) folded(dev *tensor.Device) []float32 {
	if p.weight.Divisors == nil {
		return p.weight.Folded(dev, p.scales).Float32s() // adding and subtracting an offset would round
	}
	gain := p.effective(p.weight)
	return p.norm.WeightFor(gain.Folded(dev, p.scales)).Float32s()
}

// FoldFactors say how one input of a block differs from the source's, by folding and by tuning its norm.
// A unit saves them for each of its block's Mappings.
type FoldFactors struct {
	// Scales have divided the input's channels, and Divisors the rows of the linear layer that produces it.
	// They are nil where nothing changed.
	Scales, Divisors []float32
}

func (b *block) foldFactors() []FoldFactors {
	factors := make([]FoldFactors, len(b.mappings))
	for i, mapping := range b.mappings {
		if mapping.Norm != nil && b.params[mapping.Norm.Weight] != nil {
			if ratios := b.params[mapping.Norm.Weight].gainRatios(); ratios != nil {
				factors[i].Scales = slices.Repeat(ratios, widthOf(mapping)/len(ratios)) // all heads may share the norm
			}
		} else if consumer := b.weightOf(mapping.Consumers[0]); consumer != nil && consumer.scales != nil {
			factors[i] = FoldFactors{consumer.scales, mapping.Divisors(consumer.scales)}
		}
	}
	return factors
}

// gainRatios divides the gain of a norm in the source by its gain as stored. It returns nil for an unchanged norm.
func (p *param) gainRatios() []float32 {
	if p.weight.Divisors == nil && !p.isTuned {
		return nil
	}
	ratios := p.sourceGain().Float32s()
	for i, before := range ratios {
		ratios[i] = 1 // a dead channel's ratio does not matter
		if after := p.values[i] + float32(p.norm.Offset); before != 0 && after != 0 {
			ratios[i] = before / after
		}
	}
	return ratios
}
