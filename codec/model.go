// Package codec reads and writes the stored formats of weights. Each format has files of its own
// for its tensor names, its config, its decoder and, if requant writes it, its encoder.
// Formats meet in the middle: any run of any weight decodes to floats.
package codec

import (
	"cmp"
	"context"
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
	// Dropped lists the tensors that mean nothing once the weights are decoded.
	Dropped []report.LeftOut
	// HasRenamedExperts says that Mixtral's experts are stored as gate_proj, up_proj and down_proj.
	HasRenamedExperts bool

	weights []*Weight
	byName  map[string]*Weight
	// isTranslated says that the weights have been given the names of transformers.
	isTranslated bool
}

// Open groups a checkpoint's tensors into weights. It reads headers, the config and
// small records of shapes, and refuses a quantization that it cannot decode.
func Open(source *checkpoint.Checkpoint) (*Model, error) {
	settings, err := readQuantization(source)
	if err != nil {
		return nil, err
	}
	model := &Model{Checkpoint: source, DType: modelDType(source), Method: settings.Method, byName: map[string]*Weight{}}
	parts := &claims{Checkpoint: source, owners: map[*safetensors.Tensor]string{}}
	packed, err := findAllPacked(parts, settings, model.DType)
	if err != nil {
		return nil, err
	}
	var unclaimed []*safetensors.Tensor
	for _, stored := range source.Tensors() {
		weight := packed[stored]
		switch {
		case weight != nil:
		case parts.owners[stored] != "":
			continue
		case (len(packed) > 0 || settings.Method != "") && isActivationScale(stored.Name):
			model.Dropped = append(model.Dropped, report.LeftOut{Name: stored.Name, Reason: "scales quantized activations or a quantized cache, which the output does not have"})
			continue
		default:
			weight, unclaimed = denseWeight(stored), append(unclaimed, stored)
		}
		if other := model.byName[weight.Name]; other != nil {
			return nil, refuse(stored, "and %s both hold %s", other.Parts[0].Name, weight.Name)
		}
		model.weights, model.byName[weight.Name] = append(model.weights, weight), weight
	}
	if err := refuseStrays(unclaimed); err != nil {
		return nil, err
	}
	if err := checkGPTQLabel(model.weights, settings.Int4); err != nil {
		return nil, err
	}
	model.dropTiedHead()
	model.renameMixtralExperts()
	if err := model.translateMistral(); err != nil {
		return nil, err
	}
	return model, nil
}

// OpenPath opens the checkpoint at a path as a Model, which the caller closes. ctx is as for checkpoint.Open.
func OpenPath(ctx context.Context, path string) (*Model, error) {
	return Adopt(checkpoint.Open(ctx, path))
}

// Adopt is Open for a checkpoint that has just been opened, and which it closes on failure.
func Adopt(source *checkpoint.Checkpoint, err error) (*Model, error) {
	if err != nil {
		return nil, err
	}
	model, err := Open(source)
	if err != nil {
		source.Close()
	}
	return model, err
}

// Close unmaps the checkpoint.
func (m *Model) Close() error { return m.Checkpoint.Close() }

// TextConfig returns the config of the language model: the text_config of a model with several parts, or else the whole.
func (m *Model) TextConfig() *checkpoint.Config { return textConfig(m.Checkpoint.Config) }

func textConfig(whole *checkpoint.Config) *checkpoint.Config {
	raw, _ := whole.Raw("text_config")
	if text, err := checkpoint.ParseConfig(raw); err == nil {
		return text
	}
	return whole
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

// dropTiedHead leaves out a tied head that is only a second name for the embedding's bytes, as in a PyTorch
// pickle. save_pretrained does likewise, and an output would otherwise store the matrix twice.
func (m *Model) dropTiedHead() {
	var tied bool
	_, _ = m.Checkpoint.Config.Get("tie_word_embeddings", &tied) // a head is kept unless this is plainly true
	head, found := m.byName["lm_head.weight"]
	if !tied || !found {
		return
	}
	isEmbedding := func(w *Weight) bool { return w != head && w.Parts[0].SharesBytes(head.Parts[0]) }
	if slices.ContainsFunc(m.weights, isEmbedding) {
		m.Drop("is tied to the embedding, and shares its storage", head)
	}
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

// Summary sums the model up under a name.
func (m *Model) Summary(name string) report.Checkpoint {
	summary := report.Checkpoint{Name: name}
	for _, share := range m.Formats() {
		summary.Format = cmp.Or(summary.Format, share.Format)
		summary.Parameters += share.Parameters
		summary.Bytes += share.Bytes
	}
	return summary
}

// findAllPacked returns the quantized weights by the tensors that hold their codes.
func findAllPacked(parts *claims, settings quantization, dtype tensor.DType) (map[*safetensors.Tensor]*Weight, error) {
	packed := map[*safetensors.Tensor]*Weight{}
	for _, stored := range parts.Tensors() {
		// NF4 goes first, because bitsandbytes can label its codes as any dtype.
		weight, err := findNF4(stored, parts)
		if weight == nil && err == nil {
			weight, err = findInt4(stored, parts, settings)
		}
		if weight == nil && err == nil {
			weight, err = findFP8(stored, parts, settings, dtype)
		}
		if err != nil {
			return nil, err
		}
		if weight != nil {
			packed[stored] = weight
		}
	}
	return packed, nil
}

// claims records which weight each companion tensor serves, so that none is used twice or forgotten.
type claims struct {
	*checkpoint.Checkpoint
	owners map[*safetensors.Tensor]string
}

func (c *claims) claim(owner, part *safetensors.Tensor) error {
	if other := c.owners[part]; other != "" {
		return refuse(part, "belongs to both %s and %s", other, owner.Name)
	}
	c.owners[part] = owner.Name
	return nil
}

// refuse names the file and the tensor before the cause.
func refuse(stored *safetensors.Tensor, format string, args ...any) error {
	return job.RefuseData(stored.File().Path(), "tensor %s %s", stored.Name, fmt.Sprintf(format, args...))
}
