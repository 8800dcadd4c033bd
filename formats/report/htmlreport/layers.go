package htmlreport

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/formats/report"
)

// place is where a weight sits in a stack of layers. Experts share a projection, with * for their number.
type place struct {
	layer      int
	projection string
}

// locate splits a name at its first number: "model.layers" is a stack.
func locate(name string) (stack string, at place, found bool) {
	parts := strings.Split(strings.TrimSuffix(name, ".weight"), ".")
	first := slices.IndexFunc(parts, isNumber)
	if first < 0 || first == len(parts)-1 {
		return "", at, false
	}
	layer, err := strconv.Atoi(parts[first])
	for i := first + 1; i < len(parts); i++ {
		if isNumber(parts[i]) {
			parts[i] = "*"
		}
	}
	return strings.Join(parts[:first], "."), place{layer, strings.Join(parts[first+1:], ".")}, err == nil
}

func isNumber(part string) bool { return part != "" && strings.Trim(part, "0123456789") == "" }

// stackErrors holds the weights' errors in one stack of layers.
type stackErrors struct {
	elements int64
	// worst is the largest relative error at each place where there is any.
	worst map[place]float64
	// For the weights of each layer that have an error, changed counts their elements, and squares sums the squared
	// error times the elements.
	squares, changed map[int]float64
}

// largestStack picks the language model where there is also, say, a vision tower.
func largestStack(tensors []report.Tensor) *stackErrors {
	stacks := map[string]*stackErrors{}
	largest := &stackErrors{}
	for _, tensor := range tensors {
		name, at, found := locate(tensor.Name)
		// Norms and biases differ only by rounding, which would stretch the scale.
		if !found || strings.Contains(at.projection, "norm") || strings.HasSuffix(at.projection, "bias") {
			continue
		}
		stack := stacks[name]
		if stack == nil {
			stack = &stackErrors{worst: map[place]float64{}, squares: map[int]float64{}, changed: map[int]float64{}}
			stacks[name] = stack
		}
		stack.elements += tensor.Elements
		if stack.elements > largest.elements {
			largest = stack
		}
		if e := tensor.RelativeError; e > 0 && isFinite(e) {
			stack.worst[at] = max(stack.worst[at], e)
			stack.squares[at.layer] += e * e * float64(tensor.Elements)
			stack.changed[at.layer] += float64(tensor.Elements)
		}
	}
	return largest
}

// byLayer returns the root mean square of the errors in each layer, weighted by size.
func (s *stackErrors) byLayer() []float64 {
	var errors []float64
	for layer, changed := range s.changed {
		if layer < maxColumns {
			errors = append(errors, make([]float64, max(0, layer+1-len(errors)))...)
			errors[layer] = math.Sqrt(s.squares[layer] / max(changed, 1))
		}
	}
	return errors
}

// weightMaps draws stacks with the same rows, columns and shades, so that they can be compared.
func weightMaps(stacks ...*stackErrors) []*heatMap {
	layers, worst := map[int]bool{}, map[string]float64{}
	for _, stack := range stacks {
		for at, e := range stack.worst {
			layers[at.layer] = true
			worst[at.projection] = max(worst[at.projection], e)
		}
	}
	if len(worst) == 0 {
		return nil
	}
	// Keep the worst projections, and show them in the order of a block.
	projections := slices.Sorted(maps.Keys(worst))
	slices.SortStableFunc(projections, func(a, b string) int { return cmp.Compare(worst[b], worst[a]) })
	projections = projections[:min(len(projections), maxRows)]
	slices.SortFunc(projections, func(a, b string) int { return cmp.Or(order(a)-order(b), cmp.Compare(a, b)) })
	var grids []*heatMap
	for _, stack := range stacks {
		grid := newHeatMap(projections, slices.Sorted(maps.Keys(layers)), func(row, layer int) float64 {
			return stack.worst[place{layer, projections[row]}]
		})
		grid.Blank, grid.Cut = "unchanged", grid.Cut || len(projections) < len(worst)
		grids = append(grids, grid)
	}
	shade(percent, grids...)
	return grids
}

// order gives a projection's position in a block. Unknown ones come first.
func order(projection string) int {
	return slices.IndexFunc([]string{"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"},
		func(suffix string) bool { return strings.HasSuffix(projection, "."+suffix) })
}
