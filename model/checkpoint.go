package model

import (
	"context"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
)

// ConfigOf parses a checkpoint's config, fits it to the way that the weights are stored, and checks them against it.
func ConfigOf(m *codec.Model) (*Config, error) {
	config, err := fittedConfig(m)
	if err != nil {
		return nil, err
	}
	if err := config.Check(m); err != nil {
		return nil, err
	}
	return config, nil
}

func fittedConfig(m *codec.Model) (*Config, error) {
	config, err := ParseConfig(m.Checkpoint.Config)
	if err != nil {
		return nil, err
	}
	config.isBare = m.IsBare()
	// Embedding models are saved from the base class, and some keep the class of the model that they were made from.
	_, hasHead := config.find(m, HeadName)
	config.Headless = !hasHead && (config.isBaseClass || config.isBare)
	return config, nil
}

// name returns what the checkpoint calls a module or weight of the base model, given its name in a causal model.
func (c *Config) name(full string) string {
	if c.isBare {
		return strings.TrimPrefix(full, codec.BasePrefix)
	}
	return full
}

// OpenCheckpoint is codec.OpenPath, less the tensors that the model's architecture has no place for.
func OpenCheckpoint(ctx context.Context, path string) (*codec.Model, error) {
	m, err := codec.OpenPath(ctx, path)
	if err != nil {
		return nil, err
	}
	if err := dropUnusedBiases(m); err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// dropUnusedBiases takes out of a checkpoint the all-zero biases that AutoGPTQ gives to layers that have none.
// It leaves alone an architecture that this package does not know.
func dropUnusedBiases(m *codec.Model) error {
	biases := slices.DeleteFunc(slices.Clone(m.Weights()), func(w *codec.Weight) bool { return !m.IsInt4Bias(w) })
	if len(biases) == 0 {
		return nil
	}
	config, err := fittedConfig(m)
	if err != nil {
		return nil //nolint:nilerr // whatever needs the config reports its faults
	}
	unbiased := map[string]bool{}
	for _, linear := range config.AllLinears() {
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
