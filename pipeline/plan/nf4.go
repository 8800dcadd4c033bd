package plan

import (
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
)

func quantizeNF4(model *codec.Model, encoding job.Encoding, skipped map[string]bool) (*fates, error) {
	linears, err := chooseLinears(model, skipped)
	if err != nil {
		return nil, err
	}
	result := &fates{encoding: encoding, dtype: model.DType, notes: linears.notes}
	if err := linears.checkExperts(result, "NF4", "AWQ (--to awq)"); err != nil {
		return nil, err
	}
	for _, weight := range model.Weights() {
		entry := Entry{Name: weight.Name, From: weight.Format, To: codec.FormatNF4}
		if reason := linears.whyDense(weight); reason != "" {
			entry = keep(weight, reason)
		} else if weight.Format == codec.FormatNF4 {
			return nil, job.Refuse("it is NF4 already, and quantizing twice would only add error: convert the original model")
		}
		result.entries = append(result.entries, entry)
	}
	dense := slices.Concat(linears.denseModules, linears.denseFused)
	if err := checkSkipList(dense, linears.quantized); err != nil {
		return nil, err
	}
	result.quantization = codec.NF4{DoubleQuant: *encoding.DoubleQuant}.Config(model.DType, dense)
	return result, nil
}

// checkSkipList refuses a list that transformers would read as covering a quantized
// module, since it matches an entry as any prefix of a name.
func checkSkipList(dense []string, quantized map[string]bool) error {
	listed, lengths := map[string]bool{}, map[int]bool{}
	for _, module := range dense {
		listed[module], lengths[len(module)] = true, true
	}
	ends := slices.Sorted(maps.Keys(lengths))
	for _, name := range slices.Sorted(maps.Keys(quantized)) {
		module := strings.TrimSuffix(name, weightSuffix)
		for _, end := range ends {
			if end < len(module) && listed[module[:end]] {
				return job.Refuse("loaders would take %s for %s, which stays dense: add --skip %[1]s", module, module[:end])
			}
		}
	}
	return nil
}
