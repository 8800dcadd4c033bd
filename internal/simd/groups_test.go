package simd

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestScaleByGroups(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{1, 7, 8, 16, 17, 224, 256, 257} {
		length := 1 + random.IntN(900)
		codes, want, groups := make([]float32, length), make([]float32, length), make([]int32, length)
		scales, zeros := make([]float32, count), make([]byte, count)
		for group := range count {
			scales[group], zeros[group] = random.Float32(), byte(random.IntN(16))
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
