package target

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/architecture"
	"github.com/requant-project/requant/target/loading"
)

// fp8Target stores linear layers as E4M3. Activations are scaled at run time, so nothing is calibrated.
type fp8Target struct{ linearTarget }

func (fp8Target) Format(options job.Encoding, _ bool) codec.Format {
	return format.FP8{PerChannel: options.Scales == job.ScalesChannel}
}

func (fp8Target) Choose(r Request) (*Choice, error) {
	linears, err := chooseLinears(r)
	if err != nil {
		return nil, err
	}
	choice := linears.newChoice(r)
	linears.noteRequantizing(choice)
	ragged := slices.DeleteFunc(slices.Clone(linears.weights), func(w *codec.Weight) bool {
		return format.FillsFP8Blocks(w.Shape[0]) && format.FillsFP8Blocks(w.Shape[1])
	})
	scales := r.Options.Scales
	if len(ragged) > 0 && scales != job.ScalesChannel {
		var note string
		if scales, note, err = scalesForRagged(ragged, scales); err != nil {
			return nil, err
		}
		choice.note(note)
	}
	why, err := linears.whyNotBlocks()
	switch {
	case err != nil:
		return nil, err
	case why != "" && scales == job.ScalesBlock:
		return nil, job.Refuse("with block scales, %s: use --scales channel", why)
	case why != "" && scales == "":
		scales = job.ScalesChannel
		choice.note("Each output channel gets a scale. With block scales, " + why + ".")
	}
	if loading.VLLMLacksBlockFP8(r.Source) && scales != job.ScalesChannel {
		scales = cmp.Or(scales, job.ScalesChannel)
		choice.note("vLLM loads this model in FP8 only with --scales channel, which is the default for it.")
	}
	choice.Options.Scales = cmp.Or(scales, job.ScalesBlock)
	if scales != job.ScalesChannel {
		return choice, linears.describeFP8Blocks(choice, r)
	}
	scheme := func(strategy string, dynamic bool) any {
		return map[string]any{
			"num_bits": 8, "type": "float", "symmetric": true, "strategy": strategy, "dynamic": dynamic,
		}
	}
	choice.Quantization = linears.compressedConfig("float-quantized", map[string]any{
		"weights": scheme("channel", false), "input_activations": scheme("token", true),
	})
	return choice, linears.checkMixedDTypes(r.Source)
}

// whyNotBlocks says why transformers would not run a model that has block scales, or gives "".
func (c *linearChoice) whyNotBlocks() (string, error) {
	isCustom := func(w *codec.Weight) bool { return c.locate(w).Kind == architecture.CustomExperts }
	switch needsChannels, err := c.checkSplitWeights(); {
	case err != nil:
		return "", err
	case needsChannels:
		return "transformers fails to split this model's fused projections", nil
	case c.origin == fromTable && slices.ContainsFunc(c.weights, isCustom):
		return "transformers replaces these experts by a module that computes otherwise", nil
	}
	return "", nil
}

// describeFP8Blocks completes a choice of block scales, in the format of DeepSeek and Qwen.
func (c *linearChoice) describeFP8Blocks(choice *Choice, r Request) error {
	dense, err := c.dense.notConverted()
	if err != nil {
		return err
	}
	choice.Quantization = map[string]any{
		"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
		"weight_block_size":      []int{format.FP8Block, format.FP8Block},
		"modules_to_not_convert": dense, // for transformers
		"ignored_layers":         dense, // for vLLM
	}
	c.castDenseWeights(choice, r.Source)
	if spec, err := r.Spec(); err == nil { // else the architecture is unknown
		choice.note(c.tensorParallelNote(spec, func(part model.Linear) bool {
			return format.FillsFP8Blocks(part.Inputs) && (format.FillsFP8Blocks(part.Outputs) || isReplicated(part))
		}))
	}
	return nil
}

// scalesForRagged chooses for a model with weights that 128 does not divide. The one short block that loaders
// take is at the last rows of a layer that nothing is fused behind, as in DeepSeek-V3's own files.
func scalesForRagged(ragged []*codec.Weight, requested string) (scales, note string, err error) {
	example := fmt.Sprintf("128 does not divide the shape %v of %s", ragged[0].Shape, ragged[0].Name)
	if requested == "" {
		note = example + ", so each output channel gets a scale, in the compressed-tensors format."
		return job.ScalesChannel, note, nil
	}
	for _, weight := range ragged {
		isLastOfFused := strings.HasSuffix(weight.Name, ".kv_a_proj_with_mqa"+codec.WeightSuffix)
		if !isLastOfFused || !format.FillsFP8Blocks(weight.Shape[1]) {
			return "", "", weight.Refuse("has shape %v, and loaders need blocks of 128 to divide it: use --scales channel",
				weight.Shape)
		}
	}
	return requested, example + ". Its last block is short, as in DeepSeek's own files; " +
		"transformers misreads that where it has no GPU.", nil
}
