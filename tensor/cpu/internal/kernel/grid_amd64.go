package kernel

import "github.com/requant-project/requant/internal/simd"

// GridFor returns the fastest grid kernels that a level allows. All give the same bits.
func GridFor(level simd.Level) Grid {
	switch level {
	case simd.AVX2:
		return Grid{addErrorAVX2, roundShiftedAVX2}
	case simd.AVX512, simd.AVX512BF16:
		return Grid{addErrorAVX512, roundShiftedAVX512}
	}
	return portableGrid
}
