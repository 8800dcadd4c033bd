package simd

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestScaleByGroups(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{1, 7, 8, 9, 32, 33, 127, 128, 129, 448, 512, 513} {
		length := 1 + random.IntN(900)
		codes, want, groups := make([]float32, length), make([]float32, length), make([]int32, length)
		scales, zeros := make([]float32, count), make([]byte, count)
		for group := range count {
			scales[group], zeros[group] = ToF16.apply(random.Float32()-0.5), byte(random.IntN(16))
		}
		if count == 127 {
			scales[5] = 0.1 // needs every bit of an F32
		}
		for i := range codes {
			code, group := random.IntN(16), random.IntN(count)
			codes[i], groups[i], want[i] = float32(code), int32(group), float32(code-int(zeros[group]))*scales[group]
		}
		for _, level := range Levels() {
			got := slices.Clone(codes)
			if level.ScaleByGroups(got, groups, scales, zeros); !slices.Equal(got, want) {
				t.Errorf("%v differs with %d groups", level, count)
			}
		}
	}
}
