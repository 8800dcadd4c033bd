package plan

import (
	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/loading"
)

// unloadable holds the model types that transformers cannot run once they are quantized, whatever the skip list
// says, each with the reason. `make conformance-architectures` finds them.
var unloadable = map[string]string{
	"cosmos3_edge": "it renames the projections that would be quantized",
	"hy_v4":        "it loads some of the tensors in dtypes that the model cannot compute with",
}

// checkLoadable refuses a source whose output, with a given quant_method, would not run in transformers.
func checkLoadable(source *codec.Model, method string) error {
	var family string
	if _, err := source.Checkpoint.Config.Get("model_type", &family); err != nil {
		return err
	}
	if why := unloadable[family]; why != "" {
		return job.Refuse("transformers cannot run a quantized %s, because %s; --to bf16, f16 and f32 work for any model", family, why)
	}
	if family == "unlimited_ocr" && method == "fp8" {
		return job.Refuse("transformers fails to load %s in block FP8: use --scales channel", family)
	}
	if why := loading.FusedExpertsFault(source, method); why != "" {
		return job.Refuse("%s: use --to fp8 --scales block", why)
	}
	return nil
}
