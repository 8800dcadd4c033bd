package search

import (
	"cmp"
	"math"
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
)

// limits bound the upgrades that a search ranks.
type limits struct {
	// bytes is the most that they may add to the output.
	bytes int64
	// withExperts lets routed experts stay dense.
	withExperts bool
}

// step takes a module from one format to a more precise one.
type step struct {
	plan.Upgrade
	// from is the variant that it leaves, and "" for the baseline's format.
	from string
	// added is the bytes that it takes, and saved the KL.
	added int64
	saved float64
	// worth is the KL saved per byte, but no more than that of the module's step before.
	worth float64
}

// stepsOf returns a module's way to dense. Each step is the one that is worth most from where it starts, so a format
// that is a poor buy is passed over.
func stepsOf(module plan.Module, costs costs) (steps []step) {
	at, cost := step{worth: math.Inf(1)}, costs.ofBaseline(module)
	for rest := module.Upgrades(); len(rest) > 0; {
		stepTo := func(to plan.Upgrade) step {
			added, saved := to.Bytes-at.Bytes, cost-costs.of(to)
			// A tiny matrix can be smaller dense than with its tables.
			return step{to, at.Variant, added, saved, min(at.worth, saved/float64(max(added, 1)))}
		}
		best := 0
		for i := range rest {
			if stepTo(rest[i]).worth >= stepTo(rest[best]).worth {
				best = i
			}
		}
		at, cost, rest = stepTo(rest[best]), costs.of(rest[best]), rest[best+1:]
		steps = append(steps, at)
	}
	return steps
}

// rank orders every module's steps by their worth. It leaves out those that pass a limit or would make more than half
// of the weights dense.
func rank(modules []plan.Module, costs costs, limit limits) (ranked []step) {
	var steps []step
	var parameters int64
	for _, module := range modules {
		parameters += module.Parameters
		if limit.withExperts || module.Role() != model.Routed {
			steps = append(steps, stepsOf(module, costs)...)
		}
	}
	slices.SortStableFunc(steps, func(a, b step) int { return cmp.Compare(b.worth, a.worth) })
	denseRoom, reached := parameters/2, map[string]string{}
	for _, s := range steps {
		if reached[s.Name] != s.from || s.added > limit.bytes || s.IsDense() && s.Parameters > denseRoom {
			continue
		}
		if s.IsDense() {
			denseRoom -= s.Parameters
		}
		limit.bytes -= s.added
		reached[s.Name], ranked = s.Variant, append(ranked, s)
	}
	return ranked
}

// upgradesOf returns where some steps leave each module that they touch.
func upgradesOf(steps []step) (upgrades []plan.Upgrade) {
	positions := map[string]int{}
	for _, s := range steps {
		if _, isListed := positions[s.Name]; !isListed {
			positions[s.Name] = len(upgrades)
			upgrades = append(upgrades, plan.Upgrade{})
		}
		upgrades[positions[s.Name]] = s.Upgrade
	}
	return upgrades
}
