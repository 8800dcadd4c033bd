package search

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/tensor"
)

// roundedLinear is one of the baseline's packed layers, with its folding undone so that it fits the source's block.
type roundedLinear struct {
	weight *codec.Weight
	// scales were folded into its columns, and divisors into its rows. bias is the source's. Any may be nil.
	scales, divisors, bias []float32
	// errorShare is how much of the layer's rounding error is kept, to stand in for a more precise format.
	errorShare float64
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
	if r.scales != nil {
		x = x.Div(tensor.FromSlice(dev, r.scales))
	}
	y := x.LinearPacked(borrowed)
	if r.divisors != nil {
		y = y.Mul(tensor.FromSlice(dev, r.divisors))
	}
	if r.bias != nil {
		y = y.Add(tensor.FromSlice(dev, r.bias))
	}
	return y
}

// inPlaceOf returns a layer that differs from the source's by errorShare of what this one does.
func (r *roundedLinear) inPlaceOf(exact model.Layer) model.Layer {
	if r.errorShare == 1 {
		return r
	}
	return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		return r.Forward(x).MulScalar(r.errorShare).Add(exact.Forward(x).MulScalar(1 - r.errorShare))
	})
}

// roundedLinears returns the layers that the baseline quantizes in a block, by module.
func (m *meter) roundedLinears(layer int) (map[string]*roundedLinear, error) {
	mappings := m.source.Mappings(layer)
	factors := make([]calibrate.FoldFactors, len(mappings))
	if planned := m.Plan.Calibration; planned != nil {
		path := m.Units.File(planned.FirstUnit+layer, m.units[planned.FirstUnit+layer].Attempt, work.FoldsExtension)
		if found, err := work.ReadJSON(m.ctx, m.Store, path, &factors); !found || len(factors) != len(mappings) {
			return nil, cmp.Or(err, fmt.Errorf("%s is damaged", path))
		}
	}
	linears := map[string]*roundedLinear{}
	for i, mapping := range mappings {
		for _, linear := range mapping.Consumers {
			weight, _ := m.baseline.Weight(linear.Module + codec.WeightSuffix) // opening the model found it
			if !weight.IsPacked() {
				continue
			}
			rounded := &roundedLinear{weight: weight, scales: factors[i].Scales, errorShare: 1}
			if bias, _ := m.Source.Weight(linear.Module + codec.BiasSuffix); linear.Bias {
				var err error
				if rounded.bias, err = validate.DecodeAll(bias); err != nil {
					return nil, err
				}
			}
			linears[linear.Module] = rounded
		}
		if factors[i].Divisors != nil {
			linears[mapping.Producer.Module].divisors = factors[i].Divisors
		}
	}
	return linears, nil
}

// withFoldFactors returns a baseline's units. It calibrates again any block that lacks its fold factors, as those of
// earlier releases do.
func (m *meter) withFoldFactors(baseline job.Draft) ([]job.Unit, error) {
	units := slices.Clone(baseline.Units)
	if m.Plan.Calibration == nil {
		return units, nil
	}
	hooks := calibrate.Hooks{
		WithDevices: func(work func(tensor.Group) error) error { return work(tensor.Group{m.dev}) },
		Progress:    m.progress, OnFirstBatch: func() {},
	}
	for index := m.Plan.Calibration.FirstUnit; index < len(units); index++ {
		path := m.Units.File(index, units[index].Attempt, work.FoldsExtension)
		found, err := work.ReadJSON(m.ctx, m.Store, path, new(json.RawMessage))
		if !found && err == nil {
			task := job.UnitTask{Draft: baseline, Index: index, Previous: &units[index-1]}
			units[index], err = calibrate.Block(m.ctx, m.Job, task, hooks)
		}
		if fault := units[index].Fault; fault != "" || err != nil {
			return nil, cmp.Or(err, errors.New(fault))
		}
	}
	return units, nil
}
