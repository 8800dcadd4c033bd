package loading

import (
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
)

// FusedExpertsFault says why transformers would not find a model's experts under a quant_method, or gives "".
// For two methods it replaces Llama 4's experts by one MLP each, whether or not they are in the skip list.
func FusedExpertsFault(model *codec.Model, method string) string {
	var family string
	_, _ = model.Checkpoint.Config.Get("model_type", &family) // any other value is no Llama 4
	if !strings.HasPrefix(family, "llama4") || method != "bitsandbytes" && method != "compressed-tensors" {
		return ""
	}
	if !slices.ContainsFunc(model.Weights(), func(w *codec.Weight) bool { return strings.HasSuffix(w.Name, ".experts.gate_up_proj") }) {
		return ""
	}
	return fmt.Sprintf("with %s, transformers does not load the fused experts of %s, and would run on random weights", method, family)
}
