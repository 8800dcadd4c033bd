package htmlreport

import (
	"math"
	"strconv"
	"strings"
)

// number writes three significant digits, with an exponent only where zeros would be hard to count.
func number(value float64) string { return significant(value, 3) }

func percent(share float64) string { return number(100*share) + "%" }

func significant(value float64, digits int) string {
	scientific := strconv.FormatFloat(value, 'e', digits-1, 64)
	rounded, _ := strconv.ParseFloat(scientific, 64) // one that overflows is an infinity
	if size := math.Abs(rounded); size == 0 || size >= 1e-4 && size < 1e6 {
		return strconv.FormatFloat(rounded, 'f', -1, 64)
	}
	return strings.NewReplacer("e-0", "e-", "e+0", "e", "e+", "e").Replace(strconv.FormatFloat(rounded, 'e', -1, 64))
}

// change writes how far after is from before.
func change(before, after float64) string {
	switch {
	case before == after:
		return "no change"
	case before == 0:
		return "up from 0"
	case after > before:
		return "+" + percent(after/before-1)
	}
	return "−" + percent(1-after/before)
}

// roundUp returns the next of 1, 2, 5, 10, 20 and so on, at any scale. What has no scale gives 0.01.
func roundUp(value float64) float64 {
	power := math.Pow(10, math.Floor(math.Log10(value)))
	for _, multiple := range []float64{1, 2, 5, 10} {
		if power > 0 && multiple*power >= value {
			return multiple * power
		}
	}
	return 0.01
}

func isFinite(value float64) bool { return math.Abs(value) <= math.MaxFloat64 }

// estimate is a figure measured on a sample of text.
type estimate struct{ value, standardError float64 }

// margin is the half width of an error bar.
func (e estimate) margin() float64 { return 2 * e.standardError }

// errorBar places an estimate on a track, in percent of the track's length.
type errorBar struct {
	Series         int
	Low, Mid, High string
}

// gauge is a track with its ends labelled, and an error bar for each estimate.
type gauge struct {
	From, To string
	Bars     []errorBar
}

func newGauge(from, to float64, label func(float64) string, estimates ...estimate) gauge {
	place := func(value float64) string {
		share := (value - from) / (to - from)
		if !isFinite(share) {
			share = 0
		}
		return strconv.FormatFloat(100*min(max(share, 0), 1), 'f', 1, 64) + "%"
	}
	g := gauge{From: label(from), To: label(to)}
	for i, e := range estimates {
		g.Bars = append(g.Bars, errorBar{
			Series: len(estimates) - i, Low: place(e.value - e.margin()), Mid: place(e.value),
			High: place(e.value + e.margin()),
		})
	}
	return g
}
