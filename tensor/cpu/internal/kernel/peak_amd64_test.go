package kernel

import (
	"runtime"
	"sync"
	"testing"

	"github.com/requant-project/requant/internal/simd"
)

// BenchmarkPeak measures the arithmetic that GOMAXPROCS cores can do on registers alone,
// which is the ceiling for a matrix product.
func BenchmarkPeak(b *testing.B) {
	const steps = 1 << 22
	for _, peak := range []struct {
		name     string
		level    simd.Level
		spin     func(int)
		products int // in one row of one step
	}{
		{"F32/avx2", simd.AVX2, spinAVX2, widthAVX2},
		{"F32/avx512", simd.AVX512, spinAVX512, widthAVX512},
		{"BF16/avx512", simd.AVX512BF16, spinPairsAVX512, 2 * widthAVX512},
	} {
		if peak.level > simd.Best {
			continue
		}
		b.Run(peak.name, func(b *testing.B) {
			threads := runtime.GOMAXPROCS(0)
			for range b.N {
				var group sync.WaitGroup
				for range threads {
					group.Go(func() { peak.spin(steps) })
				}
				group.Wait()
			}
			operations := 2 * TileRows * peak.products * steps * threads * b.N
			b.ReportMetric(float64(operations)/b.Elapsed().Seconds()/1e9, "GFLOP/s")
		})
	}
}
