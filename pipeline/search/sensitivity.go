package search

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/fisher"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/target"
	"github.com/requant-project/requant/tensor"
)

// costs holds the mean KL that rounding one linear layer alone would cause, by module and then by variant.
// The baseline's format has no name.
type costs map[string]map[string]float64

// ofBaseline is the cost of a module as the baseline rounds it.
func (c costs) ofBaseline(module plan.Module) float64 { return c.in(module, "") }

// of is the cost of a module after an upgrade.
func (c costs) of(upgrade plan.Upgrade) float64 {
	if upgrade.IsDense() {
		return 0
	}
	return c.in(upgrade.Module, upgrade.Variant)
}

func (c costs) in(module plan.Module, variant string) (total float64) {
	for _, linear := range module.Linears {
		total += c[linear.Module][variant]
	}
	return total
}

// measureCosts prices every format of every layer in one backward pass, as package fisher explains.
func (m *meter) measureCosts() (costs, error) {
	return cached(m, "sensitivity", func() (costs, error) {
		layers, all := m.source.Layers, costs{}
		var ofBlock costs
		prepare := func(layer int, block *model.Block) (err error) {
			ofBlock, err = m.addHooks(layer, block)
			return err
		}
		backward := m.newPass("gradient", fisher.Backward{Forward: m.sourcePass, Seed: 1, Prepare: prepare}.Loader(m.ctx))
		// A step's input is deleted only once its costs are saved.
		for step := 1; step <= layers; step++ {
			found, err := cached(m, fmt.Sprint("sensitivity-", step), func() (costs, error) {
				err := backward.Run(m.ctx, step, backward.Load, pass.Options{Save: true})
				saveErr := backward.Wait()
				return ofBlock, cmp.Or(err, saveErr, m.checkFinite(ofBlock))
			})
			if err != nil {
				return nil, err
			}
			for module, byVariant := range found {
				all[module] = byVariant
			}
			m.advance(backwardCost)
			if err := errors.Join(m.removeInput(backward, step), m.removeInput(m.sourcePass, layers-step)); err != nil {
				return nil, err
			}
		}
		return all, m.removeInput(backward, layers+1)
	})
}

func (m *meter) checkFinite(found costs) error {
	for _, byVariant := range found {
		for _, cost := range byVariant {
			if !(cost <= math.MaxFloat64) {
				return m.notFinite()
			}
		}
	}
	return nil
}

// addHooks makes a block add up the costs of the layers that the baseline rounds, as gradients go back through it.
func (m *meter) addHooks(layer int, block *model.Block) (costs, error) {
	rounded, err := m.roundedLinears(layer)
	if err != nil {
		return nil, err
	}
	found, tokens := costs{}, len(m.Plan.Search.Windows)*len(m.Plan.Search.Windows[0])
	// cost is the mean of (g·d)²/2, where d is a change to a layer's output.
	cost := func(change, gradient *tensor.Tensor) float64 {
		effects := change.Mul(gradient).Sum(-1)
		return effects.Mul(effects).Sum().Item() / float64(2*tokens)
	}
	block.WrapLinears(func(linear model.Linear, exact model.Layer) model.Layer {
		baseline := rounded[linear.Module]
		if baseline == nil || err != nil {
			return exact
		}
		if found[linear.Module] == nil {
			found[linear.Module] = map[string]float64{}
		}
		var estimates []estimate
		if linear.Role != model.Routed {
			estimates, err = m.estimates(linear, baseline)
		}
		return fisher.Hooked(exact, func(input, gradient *tensor.Tensor) {
			measured := cost(baseline.Forward(input).Sub(exact.Forward(input)), gradient)
			found[linear.Module][""] += measured
			for _, e := range estimates {
				if e.errors != nil {
					found[linear.Module][e.variant] += cost(input.Linear(e.errors), gradient)
				} else {
					found[linear.Module][e.variant] += e.share * measured
				}
			}
		})
	})
	return found, err
}

// estimate is what a variant's cost comes from.
type estimate struct {
	variant string
	// errors are those of rounding the weight plainly. They are nil for a calibrated variant, which has yet
	// to be rounded. That costs a share of what the baseline does, since errors go with the groups' ranges.
	errors *tensor.Tensor
	share  float64
}

func (m *meter) estimates(linear model.Linear, baseline *roundedLinear) (estimates []estimate, err error) {
	variants := m.Plan.Variants()
	if len(variants) == 0 {
		return nil, nil
	}
	source, _ := m.Source.Weight(linear.Module + codec.WeightSuffix) // opening the model found it
	values, err := validate.DecodeAll(source)
	if err != nil {
		return nil, err
	}
	err = m.dev.Scope(func() error {
		weight := tensor.FromSlice(m.dev, values, linear.Outputs, linear.Inputs)
		folded := weight
		if baseline.scales != nil {
			folded = weight.Mul(tensor.FromSlice(m.dev, baseline.scales))
		}
		ofBaseline := max(meanSquareRange(folded, baseline.weight.Traits().GroupSize), math.SmallestNonzeroFloat64)
		for _, variant := range variants {
			e := estimate{variant: variant.Name}
			if _, isCalibrated := variant.Format.(codec.Calibrated); isCalibrated {
				e.share = meanSquareRange(folded, variant.GroupSize) / ofBaseline
			} else {
				e.errors = plainErrors(weight, variant).Cast(tensor.BF16).Keep()
			}
			estimates = append(estimates, e)
		}
		return nil
	})
	return estimates, err
}

func meanSquareRange(weight *tensor.Tensor, groupSize int) float64 {
	groups := weight.Reshape(-1, groupSize)
	ranges := groups.Max(1).Sub(groups.Min(1))
	return ranges.Mul(ranges).Mean().Item()
}

// plainErrors returns a weight less its nearest points on a variant's symmetric grid.
func plainErrors(weight *tensor.Tensor, variant target.Variant) *tensor.Tensor {
	groups := weight.Reshape(-1, cmp.Or(variant.GroupSize, weight.Dim(1)))
	steps := groups.Abs().Max(1).DivScalar(math.Exp2(float64(variant.Bits-1))-1).Clamp(1e-30, math.MaxFloat32).Unsqueeze(1)
	return groups.Sub(groups.Div(steps).Round().Mul(steps)).Reshape(weight.Shape()...)
}
