package kernel

import "github.com/requant-project/requant/internal/simd"

func gridKernelsFor(level simd.Level) (even, table gridKernels) {
	switch level {
	case simd.AVX2:
		return gridKernels{addErrorEvenAVX2, roundShiftedEvenAVX2, snapEvenAVX2}, gridKernels{addErrorTableAVX2, roundShiftedTableAVX2, snapTableAVX2}
	case simd.AVX512, simd.AVX512BF16:
		return gridKernels{addErrorEvenAVX512, roundShiftedEvenAVX512, snapEvenAVX512}, gridKernels{addErrorTableAVX512, roundShiftedTableAVX512, snapTableAVX512}
	}
	return portableGridKernels()
}
