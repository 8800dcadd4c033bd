//go:build !cuda

package model_test

import (
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

func benchmarkBackend(*testing.B) tensor.Backend { return cpu.Default() }
