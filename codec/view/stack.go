package view

import (
	"regexp"
	"strconv"

	"github.com/requant-project/requant/codec"
)

// These views serve the families whose dense experts transformers loads only when they are fused.

var separateExpert = regexp.MustCompile(`^(.*\.experts\.)(\d+)\.(\w+)(\.weight|\.bias)$`)

// interleaveGates joins the gate_proj and up_proj that llm-compressor saves for each expert into gate_up_proj.
func interleaveGates(m *codec.Model) *codec.Model {
	return regroup(m, func(expert []string) (*codec.Weight, []*codec.Weight) {
		module, suffix := expert[1]+expert[2]+".", expert[4]
		gate, hasGate := m.Weight(module + "gate_proj" + suffix)
		up, hasUp := m.Weight(module + "up_proj" + suffix)
		if expert[3] != "gate_proj" || !hasGate || !hasUp {
			return nil, nil
		}
		if both, fits := codec.Interleave(module+fusedGateUp+suffix, gate, up); fits {
			return both, []*codec.Weight{gate, up}
		}
		return nil, nil
	})
}

// StackExperts is the inverse of SplitExperts. It fuses the experts that are stored apart.
func StackExperts(m *codec.Model, layout ExpertLayout) *codec.Model {
	if layout.Interleaved {
		m = interleaveGates(m)
	}
	return regroup(m, func(expert []string) (*codec.Weight, []*codec.Weight) {
		module, projection, suffix := expert[1], expert[3], expert[4]
		if expert[2] != "0" || projection == "up_proj" {
			return nil, nil
		}
		projections := []string{projection}
		if projection == "gate_proj" {
			projection, projections = fusedGateUp, []string{"gate_proj", "up_proj"}
		}
		members := ofEachExpert(m, module, projections, suffix)
		if len(members)%len(projections) != 0 || len(members[0].Shape) == 0 {
			return nil, nil
		}
		stack, fits := codec.Stack(module+projection, members)
		stack.Shape[0] /= len(projections)
		stack.Shape[1] *= len(projections)
		switch {
		case !fits:
			return nil, nil
		case suffix == codec.BiasSuffix:
			stack.Name += "_bias"
		case layout.Order == InputsFirst:
			stack = stack.Transposed()
		}
		return stack, members
	})
}

// ofEachExpert lists some projections of expert 0, then those of expert 1, and so on until one is missing.
func ofEachExpert(m *codec.Model, module string, projections []string, suffix string) (members []*codec.Weight) {
	for expert := 0; ; expert++ {
		for _, projection := range projections {
			member, found := m.Weight(module + strconv.Itoa(expert) + "." + projection + suffix)
			if !found {
				return members
			}
			members = append(members, member)
		}
	}
}

// regroup calls join with the match of each weight of a separate expert. A weight that join returns takes
// that one's place, and its members are left out.
func regroup(m *codec.Model, join func(expert []string) (whole *codec.Weight, members []*codec.Weight)) *codec.Model {
	replacements := map[*codec.Weight]*codec.Weight{}
	for _, weight := range m.Weights() {
		expert := separateExpert.FindStringSubmatch(weight.Name)
		if expert == nil {
			continue
		}
		if whole, members := join(expert); whole != nil {
			for _, member := range members {
				replacements[member] = nil
			}
			replacements[weight] = whole
		}
	}
	if len(replacements) == 0 {
		return m
	}
	var weights []*codec.Weight
	for _, weight := range m.Weights() {
		if whole, isMember := replacements[weight]; !isMember {
			weights = append(weights, weight)
		} else if whole != nil {
			weights = append(weights, whole)
		}
	}
	return m.WithWeights(weights)
}
