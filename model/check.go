package model

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
)

// find returns a weight by name. Tied embeddings may be stored under either name or both;
// when both are, each is used as it is, as transformers does.
func find(spec *Spec, m *codec.Model, name string) (*codec.Weight, bool) {
	weight, found := m.Weight(name)
	if !found && spec.TiedEmbeddings {
		switch embedding := spec.Embedding().Name; name {
		case spec.HeadName:
			return m.Weight(embedding)
		case embedding:
			return m.Weight(spec.HeadName)
		}
	}
	return weight, found
}

// inertSuffixes end the names of tensors that sit among the weights but play no part in the
// logits: RoPE tables that old savers wrote, and scales for an engine's KV cache or activations.
var inertSuffixes = []string{
	".inv_freq", ".cos_cached", ".sin_cached",
	".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".input_scale", ".output_scale",
}

// checkWeights makes sure from headers alone that the forward pass is that of the checkpoint.
// A weight that is missing or misshapen is refused. One that sits in a module that the pass
// runs, but that the config does not call for, gives ErrUnsupported. Modules beyond the
// pass, such as layers for multi-token prediction, are ignored.
func checkWeights(spec *Spec, m *codec.Model) error {
	expected := make(map[string]bool, len(m.Weights()))
	parameters := spec.Parameters()
	if spec.TiedEmbeddings {
		parameters = append(parameters, spec.Head())
	}
	for _, parameter := range parameters {
		weight, found := find(spec, m, parameter.Name)
		if !found {
			return job.Refuse("tensor %s is missing, though config.json calls for it", parameter.Name)
		}
		if !slices.Equal(weight.Shape, parameter.Shape) {
			return weight.Refuse("has shape %v, but config.json calls for %v", weight.Shape, parameter.Shape)
		}
		if !weight.IsFloat() {
			return weight.Refuse("holds %s, not floats", weight.Format)
		}
		expected[parameter.Name] = true
	}
	for _, weight := range m.Weights() {
		hasSuffix := func(suffix string) bool { return strings.HasSuffix(weight.Name, suffix) }
		if !expected[weight.Name] && isRun(spec, weight.Name) && !slices.ContainsFunc(inertSuffixes, hasSuffix) {
			return fmt.Errorf("%w tensor %s, which this %s config does not call for",
				ErrUnsupported, weight.Name, spec.Family)
		}
	}
	return nil
}

// isRun reports whether a tensor's name puts it in a module of the forward pass.
func isRun(spec *Spec, name string) bool {
	if rest, inLayer := strings.CutPrefix(name, spec.BlocksPrefix()); inLayer {
		number, _, _ := strings.Cut(rest, ".")
		layer, err := strconv.Atoi(number)
		return err == nil && layer < spec.Layers
	}
	outside := []string{spec.Embedding().Name, spec.OutputNorm().Weight}
	if !spec.Headless {
		outside = append(outside, spec.HeadName)
	}
	return slices.ContainsFunc(outside, func(weight string) bool {
		return strings.HasPrefix(name, strings.TrimSuffix(weight, "weight"))
	})
}
