//go:build cuda

package model_test

import (
	"testing"

	"github.com/requant-project/requant/cuda"
	"github.com/requant-project/requant/tensor"
)

func benchmarkBackend(b *testing.B) tensor.Backend {
	backend, err := cuda.Open(0)
	if err != nil {
		b.Fatal(err)
	}
	return backend
}
