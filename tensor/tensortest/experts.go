package tensortest

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/requant-project/requant/tensor"
)

func expertCases(random *rand.Rand) []Case {
	const experts, perToken = 5, 2
	width, inner, tokens := lengths(random)
	var choices []int32
	for range tokens {
		for _, expert := range random.Perm(experts - 1)[:perToken] {
			choices = append(choices, int32(expert+min(expert/2, 1))) // expert 2 gets no token
		}
	}
	routing := tensor.NewRouting(choices, perToken, experts)

	// constants gives each expert a weight that every dtype holds exactly.
	constants := func(x *T, seed, outputs, inputs int) []*T {
		return tabulate(experts, func(expert int) *T {
			values := tabulate(outputs*inputs, func(i int) float32 { return float32((7*i+5*expert+seed)%17-8) / 16 })
			return tensor.FromSlice(x.Device(), values, outputs, inputs).Cast(x.DType())
		})
	}
	matrices := func(weights []*T) []tensor.Matrix {
		return tabulate(experts, func(expert int) tensor.Matrix { return weights[expert] })
	}
	mlp := func(x *T) (gate, up, down []*T) {
		return constants(x, 1, inner, width), constants(x, 2, inner, width), constants(x, 3, width, inner)
	}
	x, weights := []int{tokens, width}, []int{tokens, perToken}
	return []Case{
		binaryCase("GroupedLinear", func(x, weights *T) *T {
			rows := routing.GroupedLinear(routing.Dispatch(x), matrices(constants(x, 0, inner, width)))
			return routing.Combine(rows, weights)
		}, x, weights).withTwin(func(in []*T) *T {
			return mixtureTwin(routing, in[0], in[1], func(expert int32, x *T) *T {
				return x.Linear(constants(x, 0, inner, width)[expert])
			})
		}),
		binaryCase("GroupedSwiGLU", func(x, weights *T) *T {
			gate, up, down := mlp(x)
			rows := routing.GroupedSwiGLU(routing.Dispatch(x), matrices(gate), matrices(up), matrices(down))
			return routing.Combine(rows, weights)
		}, x, weights).withTwin(func(in []*T) *T {
			gate, up, down := mlp(in[0])
			return mixtureTwin(routing, in[0], in[1], func(expert int32, x *T) *T {
				return x.Linear(gate[expert]).SiLU().Mul(x.Linear(up[expert])).Linear(down[expert])
			})
		}),
		routingCase(tensor.RoutingRule{PerToken: 3}, tokens, 7),
		routingCase(tensor.RoutingRule{PerToken: 2, Normalize: true}, tokens, 7),
		routingCase(tensor.RoutingRule{PerToken: 3, Sigmoid: true, Groups: 4, KeptGroups: 2, Normalize: true,
			Scale: 2.5}, tokens, 12),
	}
}

// mixtureTwin runs one token through one expert at a time.
func mixtureTwin(routing *tensor.Routing, x, weights *T, run func(expert int32, x *T) *T) *T {
	return tensor.Cat(0, tabulate(routing.Tokens(), func(token int) *T {
		sum := x.Device().Zeros(x.DType())
		for rank, expert := range routing.ExpertsOf(token) {
			sum = sum.Add(run(expert, x.Narrow(0, token, 1)).Mul(weights.Narrow(0, token, 1).Narrow(1, rank, 1)))
		}
		return sum
	})...)
}

// routingCase has a twin that chooses by sorting on the host.
func routingCase(rule tensor.RoutingRule, tokens, experts int) Case {
	bias := tabulate(experts, func(expert int) float32 { return float32(expert*5%7) / 16 })
	op := func(logits *T) *T {
		return rule.Weights(logits, rule.Choose(logits, tensor.FromSlice(logits.Device(), bias)))
	}
	return unaryCase(fmt.Sprintf("Routing %+v", rule), op, tokens, experts).withTwin(func(in []*T) *T {
		scores := logSoftmax(in[0]).Exp()
		if rule.Sigmoid {
			scores = in[0].Sigmoid()
		}
		var chosen []int32
		for row := range slices.Chunk(scores.Float64s(), experts) {
			scores := tabulate(experts, func(expert int) float64 { return row[expert] + float64(bias[expert]) })
			chosen = append(chosen, chooseOnHost(rule, scores)...)
		}
		weights := scores.Gather(1, tensor.FromSlice(scores.Device(), chosen, tokens, rule.PerToken))
		if rule.Normalize {
			weights = weights.Div(weights.Sum(1).Unsqueeze(1))
		}
		return weights.MulScalar(cmp.Or(rule.Scale, 1))
	})
}

func chooseOnHost(rule tensor.RoutingRule, scores []float64) []int32 {
	ranking := func(values []float64) []int32 {
		order := tabulate(len(values), func(i int) int32 { return int32(i) })
		slices.SortStableFunc(order, func(a, b int32) int { return cmp.Compare(values[b], values[a]) })
		return order
	}
	order := ranking(scores)
	if rule.Groups > 1 {
		size := len(scores) / rule.Groups
		kept := ranking(tabulate(rule.Groups, func(group int) float64 {
			sorted := slices.Sorted(slices.Values(scores[group*size:][:size]))
			return sorted[size-1] + sorted[size-2]
		}))[:rule.KeptGroups]
		order = slices.DeleteFunc(order, func(expert int32) bool { return !slices.Contains(kept, expert/int32(size)) })
	}
	return order[:rule.PerToken]
}

// packedExpertsCase mixes a packed expert, one without tokens or weight, and a dense one.
func packedExpertsCase(w tensor.Packed) Case {
	outputs, inputs := w.Shape()[0], w.Shape()[1]
	routing := tensor.NewRouting([]int32{2, 0, 0, 2, 2, 0}, 2, 3)
	dense := func(x *T) *T {
		values := tabulate(outputs*inputs, func(i int) float32 { return float32(i%9-4) / 64 })
		return tensor.FromSlice(x.Device(), values, outputs, inputs).Cast(x.DType())
	}
	return binaryCase("GroupedLinear of packed experts", func(x, weights *T) *T {
		experts := []tensor.Matrix{x.Device().BorrowPacked(w), nil, dense(x)}
		return routing.Combine(routing.GroupedLinear(routing.Dispatch(x), experts), weights)
	}, []int{3, inputs}, []int{3, 2}).withTwin(func(in []*T) *T {
		experts := []*T{
			tensor.FromSlice(in[0].Device(), decodeAll(w), outputs, inputs).Cast(in[0].DType()), nil, dense(in[0]),
		}
		return mixtureTwin(routing, in[0], in[1], func(expert int32, x *T) *T { return x.Linear(experts[expert]) })
	})
}
