//go:build cuda

package worker

import (
	"errors"

	"github.com/requant-project/requant/cuda"
)

type hostDriver struct{}

func (hostDriver) Count() (int, error) {
	count, err := cuda.Count()
	if errors.Is(err, cuda.ErrNoDriver) {
		err = noDriverError{err}
	}
	return count, err
}

func (hostDriver) Name(ordinal int) (string, error) {
	name, _, err := cuda.Describe(ordinal)
	return name, err
}

func (hostDriver) Check(ordinal int) error { return cuda.Check(ordinal) }

func (hostDriver) Open(ordinal int) (GPUContext, error) { return cuda.NewContext(ordinal) }

func (hostDriver) IsOutOfMemory(err error) bool { return errors.Is(err, cuda.ErrOutOfMemory) }
