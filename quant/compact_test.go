package quant

import (
	"math"
	"testing"
)

func TestCompactKeepsValuesOfAnySizeAndShowsNaN(t *testing.T) {
	size := func(i int) float64 { return math.Pow(10, float64(i/NF4BlockSize-20)) }
	values := make([]float32, 1001)
	for i := range values {
		values[i] = float32(math.Sin(float64(i*i)) * size(i))
	}
	for i, got := range Expand(Compact(values), len(values)) {
		if !(math.Abs(float64(got-values[i])) < 0.16*size(i)) {
			t.Fatalf("value %d is %g, and was %g", i, got, values[i])
		}
	}
	values[500] = float32(math.NaN())
	if first := Expand(Compact(values), len(values))[0]; !math.IsNaN(float64(first)) {
		t.Errorf("the first value is %g", first)
	}
}
