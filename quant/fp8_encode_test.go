package quant

import (
	"math"
	"testing"

	"github.com/requant-project/requant/tensor"
)

func TestE4M3RoundsToNearestEvenAndSaturates(t *testing.T) {
	unit := func(count int) *ScaleGrid {
		grid, err := NewScaleGrid([]int{count}, nil, []float32{1}, nil)
		if err != nil {
			t.Fatal(err)
		}
		return grid
	}
	finite := &FP8{Format: E4M3, Grid: unit(127), Dims: []int{127}, Rounding: tensor.F32}
	for code := range byte(127) {
		finite.Codes = append(finite.Codes, code)
	}
	steps := make([]float32, 127)
	finite.Decode(steps, 0)
	values, want := []float32{448, 464, 1e30}, []byte{126, 126, 126}
	for code := range byte(126) {
		tie := (steps[code] + steps[code+1]) / 2
		values = append(values, steps[code], math.Nextafter32(tie, 0), tie, math.Nextafter32(tie, inf))
		want = append(want, code, code, code+code%2, code+1)
	}
	for i := range want {
		values, want = append(values, -values[i]), append(want, want[i]|0x80)
	}
	eachLevel(t, func(t *testing.T, k Kernels) {
		got := make([]byte, len(values))
		k.EncodeE4M3(got, values, 0, unit(len(values)))
		for i := range got {
			if got[i] != want[i] {
				t.Fatalf("%v became %#x, want %#x", values[i], got[i], want[i])
			}
		}
	})
}
