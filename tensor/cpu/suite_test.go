package cpu_test

import (
	"testing"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/tensor/tensortest"
)

func TestBackendSuite(t *testing.T) {
	for _, level := range simd.Levels() {
		t.Run(level.String(), func(t *testing.T) {
			open := func(testing.TB) tensor.Backend { return cpu.New(cpu.Options{Threads: 3, Level: level}) }
			tensortest.Run(t, open, tensortest.FakePacked(tensor.BF16, 70, 133),
				tensortest.FakePacked(tensor.F16, 19, 64), tensortest.FakePacked(tensor.F32, 64, 7))
		})
	}
}

func BenchmarkSuite(b *testing.B) {
	tensortest.Benchmark(b, func(testing.TB) tensor.Backend { return cpu.Default() }, 1)
}
