package search

import (
	"cmp"
	"slices"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
)

const (
	// firstMargin is how far under the target a choice aims, since the gate reads another text.
	firstMargin = 0.1
	// missMargin is the same after a miss has shown how the two texts compare. It doubles with each further miss.
	missMargin = 0.02
	// maxProbes bounds the points that are measured to settle one choice.
	maxProbes = 3
	// outOfReach stands for no point.
	outOfReach = -1
)

// curve is the mean KL at each point, where point n keeps the first n ranked modules dense.
type curve struct {
	ranked []plan.Module
	// parameters counts those that the baseline quantizes.
	parameters int64
	// saved is the sum of the costs of rounding each point's dense modules.
	saved    []float64
	measured map[int]float64
	measure  measurer
}

// measurer returns the mean KL of the baseline with some modules dense.
type measurer func(dense []plan.Module) (float64, error)

// newCurve ranks modules by the KL that they save for each byte, and leaves out those that would make more than
// half of the weights dense. It ranks routed experts only if withExperts is set.
func newCurve(modules []plan.Module, costs []float64, withExperts bool, measure measurer) *curve {
	c := &curve{saved: []float64{0}, measured: map[int]float64{}, measure: measure}
	var order []int
	for i, module := range modules {
		c.parameters += module.Parameters
		if withExperts || module.Role() != model.Routed {
			order = append(order, i)
		}
	}
	// A tiny matrix can be smaller dense than with its tables.
	worth := func(i int) float64 { return costs[i] / float64(max(modules[i].Bytes, 1)) }
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(worth(b), worth(a)) })
	room := c.parameters / 2
	for _, i := range order {
		if modules[i].Parameters <= room {
			room -= modules[i].Parameters
			c.saved = append(c.saved, c.saved[c.last()]+costs[i])
			c.ranked = append(c.ranked, modules[i])
		}
	}
	return c
}

func (c *curve) last() int { return len(c.ranked) }

// kl interpolates between the nearest measured points, in proportion to the costs. Both ends must be measured.
func (c *curve) kl(point int) float64 {
	below, above := 0, c.last()
	for anchor := range c.measured {
		if anchor <= point {
			below = max(below, anchor)
		}
		if anchor >= point {
			above = min(above, anchor)
		}
	}
	if c.saved[above] == c.saved[below] {
		return cmp.Or(c.measured[point], c.measured[below])
	}
	share := (c.saved[point] - c.saved[below]) / (c.saved[above] - c.saved[below])
	return c.measured[below] + share*(c.measured[above]-c.measured[below])
}

func (c *curve) probe(point int) error {
	kl, err := c.measure(c.ranked[:point])
	c.measured[point] = kl
	return err
}

// choose returns the point to try, given those that have missed. It retraces the choices that led to
// them, so that the curve is the same however often the job was interrupted.
func (c *curve) choose(target float64, misses []job.Miss) (point int, err error) {
	for _, end := range []int{0, c.last()} {
		if err := c.probe(end); err != nil {
			return 0, err
		}
	}
	// The baseline needs no margin: it is made already, so a miss wastes little.
	if c.kl(0) > target {
		point, err = c.settle(1, target, firstMargin)
	}
	margin := missMargin
	for _, miss := range misses {
		if err != nil {
			break
		}
		point, err = c.settle(miss.Point+1, target*c.kl(miss.Point)/miss.KL, margin)
		margin *= 2
	}
	return point, err
}

// settle returns the first point, starting at from, whose KL is under a limit by a margin. Failing that, it returns
// the last point if that is under the limit at all.
func (c *curve) settle(from int, limit, margin float64) (int, error) {
	if from > c.last() || c.kl(c.last()) > limit {
		return outOfReach, nil
	}
	for probes := 0; ; probes++ {
		point := from
		for point < c.last() && c.kl(point) > limit*(1-margin) {
			point++
		}
		if _, isMeasured := c.measured[point]; isMeasured || probes == maxProbes {
			return point, nil
		}
		if err := c.probe(point); err != nil {
			return 0, err
		}
	}
}
