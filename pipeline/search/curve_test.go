package search

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
)

// world is a made-up model whose true costs the estimates get somewhat wrong.
type world struct {
	modules      []plan.Module
	costs, truth []float64
	measurements map[int]bool
}

func newWorld(seed uint64, count int) *world {
	w, random := &world{measurements: map[int]bool{}}, rand.New(rand.NewPCG(seed, 0))
	for i := range count {
		size, cost := int64(1+random.IntN(4)), math.Exp(random.NormFloat64())
		w.modules = append(w.modules,
			plan.Module{Name: fmt.Sprint(i), Linears: []model.Linear{{Layer: i}}, Parameters: size, Bytes: 3 * size})
		w.costs, w.truth = append(w.costs, cost), append(w.truth, 1.5*cost*math.Exp(random.NormFloat64()/4))
	}
	return w
}

func (w *world) kl(dense []plan.Module) (kl float64) {
	for i, cost := range w.truth {
		if !slices.ContainsFunc(dense, func(module plan.Module) bool { return module.Linears[0].Layer == i }) {
			kl += cost
		}
	}
	return kl
}

func (w *world) curve() *curve {
	return newCurve(w.modules, w.costs, false, func(dense []plan.Module) (float64, error) {
		w.measurements[len(dense)] = true
		return w.kl(dense), nil
	})
}

func TestChoiceIsTheSmallestPointWithinItsMargin(t *testing.T) {
	for seed := range uint64(100) {
		w := newWorld(seed, 120)
		c, target := w.curve(), w.kl(nil)*(0.35+0.6*float64(seed)/100)
		point := Must(c.choose(target, nil))(t)
		best := 1
		for best < c.last() && w.kl(c.ranked[:best]) > target*(1-firstMargin) {
			best++
		}
		if point < best-1 || point > best+1 || !(w.kl(c.ranked[:point]) < target) || len(w.measurements) > 2+maxProbes {
			t.Errorf("seed %d: chose point %d after %d measurements, and trying all gives %d", seed, point,
				len(w.measurements), best)
		}
	}
}

func TestMissesEndInFewRounds(t *testing.T) {
	for seed := range uint64(100) {
		w := newWorld(seed, 120)
		target, ranked := 0.9*w.kl(nil), w.curve().ranked
		// The validation text is harder, and more so the more is dense.
		gate := func(point int) float64 { return w.kl(ranked[:point]) * (1.3 + float64(seed)/100 + float64(point)/200) }
		var misses []job.Miss
		point := Must(w.curve().choose(target, nil))(t)
		for point != outOfReach && gate(point) > target && len(misses) < 10 {
			misses = append(misses, job.Miss{Point: point, KL: gate(point)})
			point = Must(w.curve().choose(target, misses))(t)
		}
		if len(misses) == 0 || len(misses) > 3 || point == outOfReach || gate(point) < 0.85*target {
			t.Errorf("seed %d: ended at point %d after the misses %v, for a target of %.3g", seed, point, misses, target)
		}
	}
}

func TestEndsOfTheCurve(t *testing.T) {
	w := newWorld(1, 40)
	last := w.curve().last()
	most, least := w.kl(nil), w.kl(w.curve().ranked)
	for name, c := range map[string]struct {
		target float64
		misses []job.Miss
		want   int
	}{
		"the baseline needs no margin":         {1.01 * most, nil, 0},
		"the last point is tried without one":  {1.01 * least, nil, last},
		"below the last point":                 {0.99 * least, nil, outOfReach},
		"a narrow miss takes the next point":   {1.01 * most, []job.Miss{{Point: 0, KL: 1.011 * most}}, 1},
		"a miss that no point could make good": {1.01 * most, []job.Miss{{Point: 0, KL: 100 * most}}, outOfReach},
		"a miss at the last point":             {1.01 * least, []job.Miss{{Point: last, KL: 1.02 * least}}, outOfReach},
	} {
		if got := Must(w.curve().choose(c.target, c.misses))(t); got != c.want {
			t.Errorf("%s: got point %d, want %d", name, got, c.want)
		}
	}
}

func TestRankingStopsAtHalfAndLeavesExpertsPacked(t *testing.T) {
	module := func(name string, role model.Role, size int64) plan.Module {
		return plan.Module{Name: name, Linears: []model.Linear{{Role: role}}, Parameters: size, Bytes: size}
	}
	modules := []plan.Module{module("dull", model.Plain, 1), module("huge", model.Plain, 12),
		module("experts", model.Routed, 5), module("keen", model.Plain, 2)}
	for withExperts, want := range map[bool][]string{false: {"keen", "dull"}, true: {"keen", "experts", "dull"}} {
		var got []string
		for _, module := range newCurve(modules, []float64{0, 24, 5, 20}, withExperts, nil).ranked {
			got = append(got, module.Name)
		}
		if !slices.Equal(got, want) {
			t.Errorf("with experts %t, the order is %v, want %v", withExperts, got, want)
		}
	}
}
