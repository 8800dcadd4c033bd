package plan

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
)

func quantizeFP8(source *codec.Model, encoding job.Encoding, skipped map[string]bool) (*fates, error) {
	linears, err := chooseLinears(source, skipped)
	if err != nil {
		return nil, err
	}
	result := &fates{dtype: source.DType, notes: linears.notes}
	var ragged []*codec.Weight
	quantizedAs := ""
	for _, weight := range source.Weights() {
		if reason := linears.whyDense(weight); reason != "" {
			result.entries = append(result.entries, keep(weight, reason))
			continue
		}
		result.entries = append(result.entries, Entry{Name: weight.Name, From: weight.Format, To: codec.FormatFP8})
		if !codec.FillsFP8Blocks(weight.Shape[0]) || !codec.FillsFP8Blocks(weight.Shape[1]) {
			ragged = append(ragged, weight)
		}
		if weight.IsPacked() {
			quantizedAs = weight.Format
		}
	}
	if quantizedAs != "" {
		result.notes = append(result.notes, fmt.Sprintf("The source is quantized already (%s). New scales can add error to it, and never take any away.", quantizedAs))
	}
	if len(ragged) > 0 && encoding.Scales != job.ScalesChannel {
		var note string
		if encoding.Scales, note, err = scalesForRagged(ragged, encoding.Scales); err != nil {
			return nil, err
		}
		result.notes = append(result.notes, note)
	}
	encoding.Scales = cmp.Or(encoding.Scales, job.ScalesBlock)
	dense := linears.dense.ignore()
	if encoding.Scales == job.ScalesBlock {
		if dense, err = linears.dense.notConverted(linears.quantized); err != nil {
			return nil, err
		}
		linears.castDenseWeights(source, result.entries)
		if config, err := model.SpecOf(source); err == nil { // else the architecture is unknown
			result.notes = append(result.notes, linears.serving(config).fp8BlockNote())
		}
	}
	result.encoding, result.quantization = encoding, codec.FP8{PerChannel: encoding.Scales == job.ScalesChannel}.Config(dense)
	return result, nil
}

// scalesForRagged chooses for a model with weights that 128 does not divide. The one short block that loaders
// take is at the last rows of a layer that nothing is fused behind, as in DeepSeek-V3's own files.
func scalesForRagged(ragged []*codec.Weight, requested string) (scales, note string, err error) {
	example := fmt.Sprintf("128 does not divide the shape %v of %s", ragged[0].Shape, ragged[0].Name)
	if requested == "" {
		return job.ScalesChannel, example + ", so each output channel gets a scale, in the compressed-tensors format.", nil
	}
	for _, weight := range ragged {
		if !strings.HasSuffix(weight.Name, ".kv_a_proj_with_mqa"+weightSuffix) || !codec.FillsFP8Blocks(weight.Shape[1]) {
			return "", "", weight.Refuse("has shape %v, and loaders need blocks of 128 to divide it: use --scales channel", weight.Shape)
		}
	}
	return requested, example + ". Its last block is short, as in DeepSeek's own files; transformers misreads that where it has no GPU.", nil
}
