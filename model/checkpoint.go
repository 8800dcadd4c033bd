package model

import (
	"context"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model/families"
	"github.com/requant-project/requant/storage"
)

// ParseConfig reads a config as transformers 4 or 5 writes it. An architecture or a setting
// that the forward pass lacks gives ErrUnsupported, and a senseless value a refusal.
func ParseConfig(config *checkpoint.Config) (*Spec, error) { return families.Parse(config) }

// SpecOf parses a checkpoint's config, names the weights as the checkpoint does, and checks them from their headers.
func SpecOf(m *codec.Model) (*Spec, error) {
	spec, err := uncheckedSpec(m)
	if err != nil {
		return nil, err
	}
	if err := checkWeights(spec, PerExpert(m)); err != nil {
		return nil, err
	}
	return spec, nil
}

func uncheckedSpec(m *codec.Model) (*Spec, error) {
	spec, err := ParseConfig(m.Checkpoint.Config)
	if err != nil {
		return nil, err
	}
	nameAsStored(spec, m)
	return spec, nil
}

// PerExpert returns a view of m that has one matrix for each expert and projection, if its family fuses them.
func PerExpert(m *codec.Model) *codec.Model {
	layout := families.FusedExperts(m.Checkpoint.Config)
	if layout == nil {
		return m
	}
	return view.SplitExperts(m, *layout)
}

// StackedExperts returns a view of m in which the experts are fused, if its family can fuse them.
func StackedExperts(m *codec.Model) *codec.Model {
	layout := families.FusedExperts(m.Checkpoint.Config)
	if layout == nil {
		return m
	}
	return view.StackExperts(m, *layout)
}

// OpenCheckpoint is reader.OpenPath, less the tensors that the model's architecture has no place for.
func OpenCheckpoint(ctx context.Context, store storage.Reader, path string) (*codec.Model, error) {
	m, err := reader.OpenPath(ctx, store, path)
	if err != nil {
		return nil, err
	}
	dropUnreadModules(m)
	if err := dropUnusedBiases(m); err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// dropUnreadModules takes out of a checkpoint the keys and values of the layers that use another's.
func dropUnreadModules(m *codec.Model) {
	spec, err := uncheckedSpec(m)
	if err != nil {
		return // whatever needs the config reports its faults
	}
	var unread []*codec.Weight
	for _, module := range spec.UnreadModules() {
		for _, suffix := range []string{codec.WeightSuffix, codec.BiasSuffix} {
			if weight, found := m.Weight(module + suffix); found {
				unread = append(unread, weight)
			}
		}
	}
	if len(unread) > 0 {
		m.Drop("is never read, since its layer shares the keys and values of an earlier one", unread...)
	}
}

// dropUnusedBiases takes out of a checkpoint the all-zero biases that AutoGPTQ gives to layers that have none.
// It leaves alone an architecture that this package does not know.
func dropUnusedBiases(m *codec.Model) error {
	biases := slices.DeleteFunc(slices.Clone(m.Weights()), func(w *codec.Weight) bool { return !m.MayBeSpareBias(w) })
	if len(biases) == 0 {
		return nil
	}
	spec, err := uncheckedSpec(m)
	if err != nil {
		return nil //nolint:nilerr // whatever needs the config reports its faults
	}
	unbiased := map[string]bool{}
	for _, linear := range spec.AllLinears() {
		unbiased[linear.Module+".bias"] = !linear.Bias
	}
	var unused []*codec.Weight
	for _, bias := range biases {
		if !unbiased[bias.Name] {
			continue
		}
		isZero, err := bias.IsZero()
		if err != nil {
			return err
		}
		if isZero {
			unused = append(unused, bias)
		}
	}
	m.Drop("is an all-zero bias of a layer that has none", unused...)
	return nil
}
