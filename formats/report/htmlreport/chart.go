package htmlreport

import (
	"cmp"
	"html/template"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/go-analyze/charts"

	"github.com/requant-project/requant/formats/report"
)

// chart is a plot of one or two series. Its labels are all numbers that this package formats.
type chart struct {
	// Title is read out by screen readers.
	Title  string
	XTitle string
	labels []string
	// maxLabels thins out labels that are wider than a layer's number.
	maxLabels int
	series    [][]float64
	// marks are single points beside two series, and are NaN where there is none.
	marks  []float64
	format func(float64) string
	isBars bool
	// omitsZero lets the axis start above zero.
	omitsZero bool
}

// lines plots values by their index, counted from 0.
func lines(title, xTitle string, format func(float64) string, series ...[]float64) *chart {
	c := &chart{Title: title, XTitle: xTitle, series: series, format: format}
	for _, values := range series {
		for len(c.labels) < len(values) {
			c.labels = append(c.labels, strconv.Itoa(len(c.labels)))
		}
	}
	if len(c.labels) == 0 {
		return nil
	}
	return c
}

// over labels the values with layers, for a series that leaves some out.
func (c *chart) over(layers []int) *chart {
	for i, layer := range layers {
		c.labels[i] = strconv.Itoa(layer)
	}
	return c
}

func (c *chart) omittingZero() *chart {
	if c != nil {
		c.omitsZero = true
	}
	return c
}

// distribution plots the share of tokens in each bin of the KL, from the first bin in use to the last.
func distribution(forwards ...*report.Forward) *chart {
	var edges []float64
	for _, forward := range forwards {
		if len(forward.KLHistogram.Edges) != len(forward.KLHistogram.Counts)+1 {
			return nil
		}
		for bin, count := range forward.KLHistogram.Counts {
			if count > 0 {
				edges = append(edges, forward.KLHistogram.Edges[bin])
			}
		}
	}
	if len(edges) == 0 {
		return nil
	}
	low, high := slices.Min(edges), slices.Max(edges)
	for _, forward := range forwards {
		edges = append(edges, forward.KLHistogram.Edges...)
	}
	edges = slices.DeleteFunc(edges, func(edge float64) bool { return edge < low || edge > high })
	slices.Sort(edges)
	edges = slices.Compact(edges)

	c := &chart{
		Title: "Share of tokens by KL", XTitle: "KL of a token, in nats (log scale)", format: percent, isBars: true,
	}
	for _, edge := range edges {
		c.labels = append(c.labels, significant(edge, 1))
	}
	for _, forward := range forwards {
		shares := slices.Repeat([]float64{math.NaN()}, len(edges)) // for a zero, the library would draw a sliver
		for bin, count := range forward.KLHistogram.Counts {
			if at, found := slices.BinarySearch(edges, forward.KLHistogram.Edges[bin]); found && count > 0 {
				shares[at] = float64(count) / float64(max(forward.Tokens, 1))
			}
		}
		c.series = append(c.series, shares)
	}
	return c
}

// The library writes colours into style attributes, which the Content-Security-Policy forbids and a
// dark theme could not change. So it paints with placeholders, and the style sheet matches their names.
var (
	palette = sync.OnceValue(func() charts.ColorPalette {
		role := func(n uint8) charts.Color { return charts.ColorRGB(1, 1, n) }
		return charts.MakeTheme(charts.ThemeOption{
			SeriesColors: []charts.Color{role(1), role(2), role(6)}, AxisSplitLineColor: role(3),
			AxisStrokeColor: role(3), TextColor: role(4), BackgroundColor: role(5),
		})
	})
	nameRoles = strings.NewReplacer(` style="`, ` data-paint="`, ";font-family:'Roboto Medium',sans-serif", "",
		"rgb(1,1,1)", "first", "rgb(1,1,2)", "second", "rgb(1,1,3)", "grid", "rgb(1,1,6)", "mark", "\n", " ")
)

// axis has round ticks that just cover some values. The library pads a range to whole numbers,
// which would flatten errors of a few percent, so it is given values in steps of this axis.
type axis struct {
	step float64
	// first is the lowest tick, in steps.
	first float64
	steps int
}

func newAxis(values []float64, omitsZero bool) axis {
	values = slices.DeleteFunc(values, func(value float64) bool { return !isFinite(value) })
	if len(values) == 0 {
		values = []float64{0}
	}
	low, high := slices.Min(values), slices.Max(values)
	if !omitsZero {
		low = min(low, 0)
	}
	step := roundUp(max(high-low, math.Abs(high)/250) / 5)
	first := math.Floor(low / step)
	if steps := math.Ceil(high/step) - first; steps >= 1 && steps <= 10 {
		return axis{step, first, int(steps)}
	}
	return axis{step, first, 1} // the values are all on one tick
}

func (a axis) inSteps(series [][]float64) [][]float64 {
	scaled := make([][]float64, len(series))
	for i, values := range series {
		for _, value := range values {
			steps := value/a.step - a.first
			if !isFinite(steps) {
				steps = charts.GetNullValue()
			}
			scaled[i] = append(scaled[i], steps)
		}
	}
	return scaled
}

// SVG draws the chart.
func (c *chart) SVG() (template.HTML, error) {
	font := charts.FontStyle{FontSize: 9.5}
	labelCount := min(len(c.labels), cmp.Or(c.maxLabels, 8))
	x := charts.CategoryAxisOption{Labels: c.labels, LabelFontStyle: font, LabelCount: labelCount}
	axis := newAxis(slices.Concat(c.series...), c.omitsZero)
	y := []charts.ValueAxisOption{{
		LabelFontStyle: font, Min: new(0.0), Max: new(float64(axis.steps)), LabelCount: axis.steps + 1,
		RangeValuePaddingScale: new(0.0),
		ValueFormatter:         func(steps float64) string { return c.format((axis.first + steps) * axis.step) },
	}}
	series := axis.inSteps(c.series)
	padding := charts.NewBox(4, 10, 12, 2)
	painter := charts.NewPainter(charts.PainterOptions{OutputFormat: charts.ChartOutputSVG, Width: 460, Height: 210})
	var err error
	if c.isBars {
		err = painter.BarChart(charts.BarChartOption{
			Theme: palette(), Padding: padding, SeriesList: charts.NewSeriesListBar(series), CategoryAxis: x,
			ValueAxis: y, BarSize: 0.85, BarMargin: new(0.0),
		})
	} else {
		list := charts.NewSeriesListLine(series)
		if c.marks != nil {
			dot := charts.Symbol{Shape: charts.SymbolDot, Size: 5}
			list = append(list, charts.LineSeries{Values: axis.inSteps([][]float64{c.marks})[0], Symbol: dot})
		}
		err = painter.LineChart(charts.LineChartOption{
			Theme: palette(), Padding: padding, SeriesList: list, XAxis: x, YAxis: y,
		})
	}
	if err != nil {
		return "", err
	}
	drawing, err := painter.Bytes()
	return template.HTML(nameRoles.Replace(string(drawing))), err
}
