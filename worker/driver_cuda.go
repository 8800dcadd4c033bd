//go:build cuda

package worker

import (
	"errors"

	"github.com/requant-project/requant/cuda"
	"github.com/requant-project/requant/tensor"
)

type hostDriver struct{}

func (hostDriver) Count() (int, error) { return cuda.Count() }

func (hostDriver) Name(ordinal int) (string, error) {
	name, _, err := cuda.Describe(ordinal)
	return name, err
}

func (hostDriver) Open(ordinal int) (tensor.Backend, error) { return cuda.Open(ordinal) }

func (hostDriver) IsOutOfMemory(err error) bool { return errors.Is(err, cuda.ErrOutOfMemory) }

func unusedGPUHint() string { return "" }
