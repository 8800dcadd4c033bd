//go:build !amd64

package kernel

import "github.com/requant-project/requant/internal/simd"

func gridKernelsFor(simd.Level) (even, table gridKernels) { return portableGridKernels() }
