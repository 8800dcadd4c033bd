// Package codec defines a model's weights and the formats that store them, without naming any quantized format.
// Formats meet in the middle: any run of any weight decodes to floats.
//
// Package format has the quantized formats, package view regroups a model's weights, and package reader opens one.
package codec

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

// Model is a checkpoint seen as weights: each stored tensor belongs to exactly one
// weight, or is dropped with a reason.
type Model struct {
	Checkpoint *checkpoint.Checkpoint
	// DType is the type that the model computes in: the config's, else that of most dense weights, else BF16.
	DType tensor.DType
	// Method is the quantization that loaders are told to expect, or empty.
	Method string
	// Quantization holds the settings that Method comes from, or nil.
	Quantization *checkpoint.Config
	// Dropped lists the tensors that mean nothing once the weights are decoded.
	Dropped []report.LeftOut
	// IsSelfContained says that the config was made from the metadata of one file, which transformers does not load.
	IsSelfContained bool
	// IsTranslated says that the weights have been given the names of transformers.
	IsTranslated bool
	// HasRenamedExperts says that Mixtral's experts are stored as gate_proj, up_proj and down_proj.
	HasRenamedExperts bool

	weights []*Weight
	byName  map[string]*Weight
}

// NewModel returns a model of a checkpoint that has no weights yet.
func NewModel(source *checkpoint.Checkpoint) *Model {
	return &Model{Checkpoint: source, DType: modelDType(source), byName: map[string]*Weight{}}
}

// Add appends a weight. It reports false, and adds nothing, if the name is taken.
func (m *Model) Add(weight *Weight) bool {
	if m.byName[weight.Name] != nil {
		return false
	}
	m.weights = append(m.weights, weight)
	m.byName[weight.Name] = weight
	return true
}

// WithWeights returns a view that has other weights and shares m's checkpoint. If two have one name it returns m,
// so that the steps which check names report the fault.
func (m *Model) WithWeights(weights []*Weight) *Model {
	view := *m
	view.weights = make([]*Weight, 0, len(weights))
	view.byName = make(map[string]*Weight, len(weights))
	for _, weight := range weights {
		if !view.Add(weight) {
			return m
		}
	}
	return &view
}

// Close unmaps the checkpoint.
func (m *Model) Close() error { return m.Checkpoint.Close() }

// TextConfig returns the config of the language model: the text_config if there is one, or else the whole.
func (m *Model) TextConfig() *checkpoint.Config {
	raw, _ := m.Checkpoint.Config.Raw("text_config")
	if text, err := checkpoint.ParseConfig(raw); err == nil {
		return text
	}
	return m.Checkpoint.Config
}

// Weights lists the weights in the checkpoint's order.
func (m *Model) Weights() []*Weight { return m.weights }

// Weight finds a weight by the name that it has when dense.
func (m *Model) Weight(name string) (*Weight, bool) {
	weight, found := m.byName[name]
	return weight, found
}

// Drop takes dense weights out of the model, and lists them in Dropped.
func (m *Model) Drop(reason string, weights ...*Weight) {
	for _, weight := range weights {
		delete(m.byName, weight.Name)
		m.Dropped = append(m.Dropped, report.LeftOut{Name: weight.Name, Reason: reason})
	}
	m.weights = slices.DeleteFunc(m.weights, func(w *Weight) bool { return m.byName[w.Name] == nil })
}

// FormatShare is the part of a model that is stored in one format.
type FormatShare struct {
	Format     string `json:"format"`
	Tensors    int    `json:"tensors"`
	Parameters int64  `json:"parameters"`
	Bytes      int64  `json:"bytes"`
	packed     bool
}

// Formats breaks the model down by format: quantized ones first, then the largest.
func (m *Model) Formats() []FormatShare {
	var shares []FormatShare
	for _, weight := range m.weights {
		i := slices.IndexFunc(shares, func(s FormatShare) bool { return s.Format == weight.Format })
		if i < 0 {
			i, shares = len(shares), append(shares, FormatShare{Format: weight.Format, packed: weight.IsPacked()})
		}
		shares[i].Tensors++
		shares[i].Parameters += int64(weight.Elements())
		shares[i].Bytes += weight.Bytes()
	}
	slices.SortStableFunc(shares, func(a, b FormatShare) int {
		switch {
		case a.packed == b.packed:
			return cmp.Compare(b.Parameters, a.Parameters)
		case a.packed:
			return -1
		}
		return 1
	})
	return shares
}

// Summary returns the model's main format and its totals, under a name.
func (m *Model) Summary(name string) report.Checkpoint {
	summary := report.Checkpoint{Name: name}
	for _, share := range m.Formats() {
		summary.Format = cmp.Or(summary.Format, share.Format)
		summary.Parameters += share.Parameters
		summary.Bytes += share.Bytes
	}
	return summary
}

// Refuse formats an error that names a tensor and its file before the cause.
func Refuse(stored *safetensors.Tensor, format string, args ...any) error {
	return job.RefuseData(stored.File().Path(), "tensor %s %s", stored.Name, fmt.Sprintf(format, args...))
}
