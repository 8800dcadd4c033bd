//go:build !amd64

package kernel

import "github.com/requant-project/requant/internal/simd"

// GridFor returns the portable grid kernels, the only ones for this architecture.
func GridFor(simd.Level) Grid { return portableGrid }
