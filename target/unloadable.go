package target

import (
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/target/loading"
)

const anyCast = "--to bf16, f16 or f32"

// unloadable holds the model types that transformers cannot run with some quant_methods, or with any, whatever the
// skip list says. `make conformance-architectures` finds them.
var unloadable = map[string]struct {
	methods      []string
	why, instead string
}{
	"cosmos3_edge":    {nil, "it renames the projections that would be quantized", anyCast},
	"hy_v4":           {nil, "it loads some tensors in dtypes that the model cannot compute with", anyCast},
	"ernie4_5_vl_moe": {[]string{"fp8", "compressed-tensors"}, "it fails to regroup the dense experts", "--to nf4"},
	"unlimited_ocr":   {[]string{"fp8"}, "it fails to split the tower's fused projections", "--scales channel"},
}

// checkLoadable refuses a source whose output, with a given quant_method, would not run in transformers.
func checkLoadable(source *codec.Model, method string) error {
	var family string
	if _, err := source.Checkpoint.Config.Get("model_type", &family); err != nil {
		return err
	}
	if known, found := unloadable[family]; found && (known.methods == nil || slices.Contains(known.methods, method)) {
		return job.Refuse("transformers cannot run %s quantized with %s, because %s: use %s",
			family, method, known.why, known.instead)
	}
	if why := loading.FusedExpertsFault(source, method); why != "" {
		return job.Refuse("%s: use --to fp8 --scales block", why)
	}
	return nil
}
