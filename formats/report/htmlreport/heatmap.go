package htmlreport

import (
	"math"
	"slices"
	"strconv"

	"github.com/requant-project/requant/formats/report"
)

// The bounds of a heat map keep a page small, whatever a checkpoint names its tensors.
const (
	maxRows    = 16
	maxColumns = 160
)

// shades is the number of colours in the style sheet. Shade 0 is for a value of zero.
const shades = 7

// heatMap has a column for each layer. It is a table, so that names stay text and each cell can be read out.
type heatMap struct {
	Layers []int
	Rows   []heatRow
	// Low, High and Blank label the ends of the scale, and cells with no value.
	Low, High, Blank string
	// Cut is set if rows or columns were left out.
	Cut bool
}

type heatRow struct {
	Name  string
	Cells []heatCell
}

type heatCell struct {
	value float64
	Text  string
	Shade int
}

func newHeatMap(rows []string, layers []int, value func(row, layer int) float64) *heatMap {
	grid := &heatMap{Layers: layers[:min(len(layers), maxColumns)], Cut: len(layers) > maxColumns}
	for i, name := range rows {
		row := heatRow{Name: name}
		for _, layer := range grid.Layers {
			row.Cells = append(row.Cells, heatCell{value: value(i, layer)})
		}
		grid.Rows = append(grid.Rows, row)
	}
	return grid
}

// ShowsValues reports whether the cells are wide enough to show their values.
func (h *heatMap) ShowsValues() bool { return len(h.Layers) <= 12 }

// Labelled reports whether a column's heading is shown.
func (h *heatMap) Labelled(column int) bool { return column%(1+len(h.Layers)/20) == 0 }

func (h *heatMap) cells(yield func(*heatCell) bool) {
	for _, row := range h.Rows {
		for i := range row.Cells {
			if row.Cells[i].value > 0 && !yield(&row.Cells[i]) {
				return
			}
		}
	}
}

// shade spreads one scale over the values of all the maps.
func shade(format func(float64) string, grids ...*heatMap) {
	low, high := math.Inf(1), 0.0
	for _, grid := range grids {
		for cell := range grid.cells {
			low, high = min(low, cell.value), max(high, cell.value)
		}
	}
	// Values that hardly differ must not look far apart.
	high = max(high, 1.1*low)
	for _, grid := range grids {
		grid.Low, grid.High = format(low), format(high)
		for cell := range grid.cells {
			cell.Text, cell.Shade = format(cell.value), min(1+int(shades*(cell.value-low)/(high-low)), shades)
		}
	}
}

// expertLoad is how the candidate spread the text over its experts.
type expertLoad struct {
	*report.Routing
	Map *heatMap
	// Ranked is set where there are too many experts for a row each. A row then holds several, busiest first.
	Ranked         bool
	Unused, Total  int
	AgreementChart *chart
}

func newExpertLoad(routing *report.Routing) *expertLoad {
	if routing == nil {
		return nil
	}
	load, experts := &expertLoad{Routing: routing}, 0
	for _, layer := range routing.Layers {
		experts = max(experts, len(layer.Tokens))
	}
	if experts == 0 {
		return nil
	}
	band := (experts + maxRows - 1) / maxRows
	load.Ranked = band > 1
	var layers []int
	var agreements []float64
	loads := map[int][]float64{}
	for _, layer := range routing.Layers {
		layers, agreements = append(layers, layer.Layer), append(agreements, layer.Agreement)
		loads[layer.Layer] = load.addLayer(slices.Clone(layer.Tokens), band)
	}
	var rows []string
	for first := 0; first < experts; first += band {
		name := "expert " + strconv.Itoa(first)
		if load.Ranked {
			name = "rank " + strconv.Itoa(first+1) + "–" + strconv.Itoa(min(first+band, experts))
		}
		rows = append(rows, name)
	}
	load.Map = newHeatMap(rows, layers, func(row, layer int) float64 { return at(loads[layer], row) })
	load.Map.Blank = "no tokens"
	shade(func(times float64) string { return significant(times, 2) + "×" }, load.Map)
	load.AgreementChart = lines("Routing agreement by layer", "Layer", percent, agreements).omittingZero().over(layers)
	return load
}

// addLayer counts a layer's experts, and returns each band's load as a multiple of an even share.
func (l *expertLoad) addLayer(tokens []int, band int) (loads []float64) {
	if l.Ranked {
		slices.Sort(tokens)
		slices.Reverse(tokens)
	}
	l.Total += len(tokens)
	for _, count := range tokens {
		if count == 0 {
			l.Unused++
		}
	}
	even := mean(tokens)
	for counts := range slices.Chunk(tokens, band) {
		loads = append(loads, mean(counts)/even)
	}
	return loads
}

func mean(counts []int) (average float64) {
	for _, count := range counts {
		average += float64(count) / float64(len(counts))
	}
	return average
}

// at returns zero past the end.
func at(values []float64, index int) float64 {
	if index < len(values) {
		return values[index]
	}
	return 0
}
