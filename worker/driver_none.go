//go:build !cuda

package worker

import "errors"

var errCPUBuild = noDriverError{errors.New(
	"this requant was built for the CPU only; `make build` adds the CUDA back end where it finds CUDA's headers")}

// hostDriver has no GPUs: the CUDA binding cannot be compiled without CUDA's headers.
type hostDriver struct{}

func (hostDriver) Count() (int, error) { return 0, errCPUBuild }

func (hostDriver) Name(int) (string, error) { return "", errCPUBuild }

func (hostDriver) Check(int) error { return errCPUBuild }

func (hostDriver) Open(int) (GPUContext, error) { return nil, errCPUBuild }

func (hostDriver) IsOutOfMemory(error) bool { return false }
