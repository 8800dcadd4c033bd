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
	costs        costs
	truth        []float64
	measurements map[int]bool
}

func newModule(name string, role model.Role, size int64, prices ...plan.Price) plan.Module {
	linear := model.Linear{Module: name, Role: role}
	return plan.Module{Name: name, Linears: []model.Linear{linear}, Parameters: size, Prices: prices}
}

func newWorld(seed uint64, count int) *world {
	w, random := &world{costs: costs{}, measurements: map[int]bool{}}, rand.New(rand.NewPCG(seed, 0))
	for i := range count {
		size, cost := int64(1+random.IntN(4)), math.Exp(random.NormFloat64())
		module := newModule(fmt.Sprint(i), model.Plain, size, plan.Price{Bytes: 3 * size})
		module.Linears[0].Layer, w.costs[module.Name] = i, map[string]float64{"": cost}
		w.modules, w.truth = append(w.modules, module), append(w.truth, 1.5*cost*math.Exp(random.NormFloat64()/4))
	}
	return w
}

func (w *world) kl(dense []plan.Upgrade) (kl float64) {
	for i, cost := range w.truth {
		if !slices.ContainsFunc(dense, func(module plan.Upgrade) bool { return module.Linears[0].Layer == i }) {
			kl += cost
		}
	}
	return kl
}

func (w *world) curve() *curve {
	return newCurve(rank(w.modules, w.costs, limits{bytes: math.MaxInt64}), func(dense []plan.Upgrade) (float64, error) {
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
		for best < c.last() && w.kl(c.upgrades(best)) > target*(1-firstMargin) {
			best++
		}
		if point < best-1 || point > best+1 || !(w.kl(c.upgrades(point)) < target) || len(w.measurements) > 2+maxProbes {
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
		gate := func(point int) float64 {
			return w.kl(upgradesOf(ranked[:point])) * (1.3 + float64(seed)/100 + float64(point)/200)
		}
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
	most, least := w.kl(nil), w.kl(w.curve().upgrades(last))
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
		return newModule(name, role, size, plan.Price{Bytes: size})
	}
	modules := []plan.Module{module("dull", model.Plain, 1), module("huge", model.Plain, 12),
		module("experts", model.Routed, 5), module("keen", model.Plain, 2)}
	for withExperts, want := range map[bool][]string{false: {"keen", "dull"}, true: {"keen", "experts", "dull"}} {
		var got []string
		found := costs{"huge": {"": 24}, "experts": {"": 5}, "keen": {"": 20}}
		for _, module := range rank(modules, found, limits{bytes: 100, withExperts: withExperts}) {
			got = append(got, module.Name)
		}
		if !slices.Equal(got, want) {
			t.Errorf("with experts %t, the order is %v, want %v", withExperts, got, want)
		}
	}
}

func TestRankingPassesOverPoorBuysAndKeepsToItsBytes(t *testing.T) {
	prices := []plan.Price{{Variant: "finer", Bytes: 1}, {Variant: "int8", Bytes: 4}, {Bytes: 12}}
	modules := []plan.Module{newModule("outliers", model.Plain, 1, prices...), newModule("even", model.Plain, 1, prices...)}
	found := costs{"outliers": {"": 100, "finer": 30, "int8": 1}, "even": {"": 60, "finer": 58, "int8": 0.1}}
	for bytes, want := range map[int64][]string{
		4: {"outliers finer", "outliers int8"}, 6: {"outliers finer", "even int8"},
		100: {"outliers finer", "even int8", "outliers int8", "outliers "},
	} {
		var got []string
		for _, s := range rank(modules, found, limits{bytes: bytes}) {
			got = append(got, s.Name+" "+s.Variant)
		}
		if !slices.Equal(got, want) {
			t.Errorf("within %d bytes, the steps are %q, want %q", bytes, got, want)
		}
	}
}
