// Package format has the quantized formats. Each has files of its own for its tensor names, its part of a config,
// its traits and decoder and, if requant writes it, its grid and encoder. Steps of the pipeline do not import it.
package format

import (
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// finder returns the weight whose codes a tensor holds, or nil if the tensor holds no codes of its format.
type finder func(codes *safetensors.Tensor, parts *claims, settings quantization) (*codec.Weight, error)

// The limits that formats of one width share.
var (
	eightBitLimits = codec.Limits{Model: report.Limits{KL: 0.1, LayerError: 0.5}, Weight: 0.15}
	fourBitLimits  = codec.Limits{Model: report.Limits{KL: 1, LayerError: 0.9}, Weight: 0.6}
)

// Read groups a checkpoint's tensors into weights, under the names that they are stored by.
func Read(source *checkpoint.Checkpoint) (*codec.Model, error) {
	model := codec.NewModel(source)
	settings, err := readQuantization(model)
	if err != nil {
		return nil, err
	}
	model.Method, model.Quantization = settings.Method, settings.section
	parts := &claims{Checkpoint: source, owners: map[*safetensors.Tensor]string{}}
	packed, err := findAllPacked(parts, settings)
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
			const reason = "scales quantized activations or a quantized cache, which the output does not have"
			model.Dropped = append(model.Dropped, report.LeftOut{Name: stored.Name, Reason: reason})
			continue
		default:
			weight = codec.UnquantizedWeight(stored)
			unclaimed = append(unclaimed, stored)
		}
		if !model.Add(weight) {
			other, _ := model.Weight(weight.Name)
			return nil, codec.Refuse(stored, "and %s both hold %s", other.Parts[0].Name, weight.Name)
		}
	}
	if err := refuseStrays(unclaimed); err != nil {
		return nil, err
	}
	if err := checkGPTQLabel(model.Weights(), settings.Int4); err != nil {
		return nil, err
	}
	return model, nil
}

// findAllPacked returns the quantized weights by the tensors that hold their codes.
func findAllPacked(parts *claims, settings quantization) (map[*safetensors.Tensor]*codec.Weight, error) {
	// NF4 goes first, because bitsandbytes can label its codes as any dtype.
	finders := slices.Concat([]finder{findNF4}, settings.finders, []finder{findInt4, findFP8})
	packed := map[*safetensors.Tensor]*codec.Weight{}
	for _, stored := range parts.Tensors() {
		for _, find := range finders {
			weight, err := find(stored, parts, settings)
			if err != nil {
				return nil, err
			}
			if weight != nil {
				packed[stored] = weight
				break
			}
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
		return codec.Refuse(part, "belongs to both %s and %s", other, owner.Name)
	}
	c.owners[part] = owner.Name
	return nil
}

// readFloats returns all of a small companion tensor, and refuses one that is not finite floats.
func readFloats(stored *safetensors.Tensor) ([]float32, error) {
	dtype, isFloat := codec.FloatDType(stored.DType)
	if !isFloat {
		return nil, codec.Refuse(stored, "is %s, where floats belong", stored.DType)
	}
	values := make([]float32, stored.Elements())
	quant.Fast.Widen(values, stored.Data(), dtype)
	if bad := quant.Fast.FirstBeyond(values, tensor.F32); bad >= 0 {
		return nil, codec.Refuse(stored, "holds %v at element %d", values[bad], bad)
	}
	return values, nil
}
