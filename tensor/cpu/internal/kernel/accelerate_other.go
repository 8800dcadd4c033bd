//go:build !amd64

package kernel

import "github.com/requant-project/requant/internal/simd"

func accelerate(*Set[float32], simd.Level) {}
