package codec

import "github.com/requant-project/requant/formats/checkpoint"

// QuantizationConfig returns the settings that Method comes from, or nil for a model that has none.
func (m *Model) QuantizationConfig() (*checkpoint.Config, error) {
	section, _, err := findDescription(m.Checkpoint)
	return section, err
}
