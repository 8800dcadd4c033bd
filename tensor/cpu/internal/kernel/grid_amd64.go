package kernel

import "github.com/requant-project/requant/internal/simd"

func gridKernelsFor(level simd.Level) (even, table gridKernels) {
	if level == simd.Portable {
		return portableGridKernels()
	}
	a := &avx512
	if level == simd.AVX2 {
		a = &avx2
	}
	const trialVectors = 4 // as in the generator
	even = gridKernels{a.addErrorEven, a.roundShiftedEven, a.snapEven, a.tryGridsEven, trialVectors * a.lanes}
	table = gridKernels{a.addErrorTable, a.roundShiftedTable, a.snapTable, a.tryGridsTable, trialVectors * a.lanes}
	return even, table
}
