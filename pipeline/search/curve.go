package search

import (
	"cmp"

	"github.com/requant-project/requant/job"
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

// curve is the mean KL at each point, where point n takes the first n ranked steps.
type curve struct {
	ranked []step
	// saved is the KL that each point's steps are estimated to save.
	saved    []float64
	measured map[int]float64
	measure  measurer
}

// measurer returns the mean KL of the baseline with some upgrades.
type measurer func([]plan.Upgrade) (float64, error)

func newCurve(ranked []step, measure measurer) *curve {
	c := &curve{ranked: ranked, saved: []float64{0}, measured: map[int]float64{}, measure: measure}
	for i, s := range ranked {
		c.saved = append(c.saved, c.saved[i]+s.saved)
	}
	return c
}

// upgrades lists those of a point. A target that is out of reach has none.
func (c *curve) upgrades(point int) []plan.Upgrade { return upgradesOf(c.ranked[:max(point, 0)]) }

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
	kl, err := c.measure(c.upgrades(point))
	c.measured[point] = kl
	return err
}

func (c *curve) probeEnds() error {
	if err := c.probe(0); err != nil {
		return err
	}
	return c.probe(c.last())
}

// choose returns the point to try, given those that have missed. It retraces the choices that led to
// them, so that the curve is the same however often the job was interrupted.
func (c *curve) choose(target float64, misses []job.Miss) (point int, err error) {
	if err := c.probeEnds(); err != nil {
		return 0, err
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
