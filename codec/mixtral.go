package codec

import "regexp"

// llm-compressor saves Mixtral's experts under the names that other families give them.
var (
	llamaStyleExpert  = regexp.MustCompile(`^(.*\.block_sparse_moe\.experts\.\d+\.)(gate|up|down)_proj\.weight$`)
	mixtralProjection = map[string]string{"gate": "w1", "up": "w3", "down": "w2"}
)

// renameMixtralExperts gives such experts Mixtral's own names.
func (m *Model) renameMixtralExperts() {
	var family string
	_, _ = m.Checkpoint.Config.Get("model_type", &family) // any other value is no Mixtral
	if family != "mixtral" {
		return
	}
	for _, weight := range m.weights {
		match := llamaStyleExpert.FindStringSubmatch(weight.Name)
		if match == nil {
			continue
		}
		if name := match[1] + mixtralProjection[match[2]] + weightSuffix; m.byName[name] == nil {
			delete(m.byName, weight.Name)
			weight.Name, m.byName[name] = name, weight
			m.HasRenamedExperts = true
		}
	}
}
