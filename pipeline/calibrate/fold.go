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
	producers, readers []*part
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
		f.producers = append(f.producers, b.parts[mapping.Norm.Weight])
	} else {
		f.producers = append(f.producers, b.parts[mapping.Producer.Module+codec.WeightSuffix])
		if mapping.Producer.Bias {
			f.producers = append(f.producers, b.parts[mapping.Producer.Module+codec.BiasSuffix])
		}
	}
	for _, linear := range slices.Concat(mapping.Consumers, mapping.Routers) {
		f.readers = append(f.readers, b.parts[linear.Module+codec.WeightSuffix])
	}
	if slices.ContainsFunc(slices.Concat(f.producers, f.readers), func(p *part) bool { return p == nil || !p.hasHeadroom() }) {
		return f, false
	}
	if mapping.Norm != nil {
		norm := f.producers[0].effective(f.producers[0].weight)
		f.gain = norm.Rows(0, norm.Outputs).Float32s()
	}
	return f, true
}

const smallestNormalF16 = 0x1p-14

// hasHeadroom allows for the greatest scales, which a matrix may take on both axes, and for steps that F16 would round coarsely.
func (p *part) hasHeadroom() bool {
	if p.quantized && p.dtype == tensor.F16 && p.largest/round.MaxScale < smallestNormalF16 {
		return false
	}
	return (p.largest+p.norm.Offset)*overhang*math.Pow(round.MaxScale, float64(len(p.source.Shape))) <= limitOf(p.dtype)
}

// realize derives each scale from the folded norm as it will be stored, so that rounding the norm costs nothing.
func (f fold) realize(scales []float32) []float32 {
	if f.gain == nil {
		return scales
	}
	norm := f.producers[0]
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
	return scales
}

func (f fold) apply(scales []float32) {
	for _, p := range f.producers {
		p.weight.Divisors = f.mapping.Divisors(scales)
	}
	for _, p := range f.readers {
		p.scales = scales
	}
}

// effective returns what a part's stored values multiply by: a norm's gain, or any other weight as it is.
func (p *part) effective(stored round.Weight) round.Weight {
	rows := stored.Rows
	stored.Rows = func(first, count int) *tensor.Tensor { return p.norm.Gain(rows(first, count)) }
	return stored
}

// folded returns the values to store for a dense part, with the scales folded in.
func (p *part) folded(dev *tensor.Device) []float32 {
	if p.weight.Divisors == nil {
		return p.weight.Folded(dev, p.scales).Float32s() // adding and subtracting an offset would round
	}
	gain := p.effective(p.weight)
	return p.norm.WeightFor(gain.Folded(dev, p.scales)).Float32s()
}
