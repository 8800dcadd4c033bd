//go:build !cuda

package worker

import (
	"os"

	"github.com/requant-project/requant/tensor"
)

// hostDriver has no GPUs: the CUDA binding cannot be in a program that must start without a driver.
type hostDriver struct{}

func (hostDriver) Count() (int, error) { return 0, errCPUBuild }

func (hostDriver) Name(int) (string, error) { return "", errCPUBuild }

func (hostDriver) Open(int) (tensor.Backend, error) { return nil, errCPUBuild }

func (hostDriver) IsOutOfMemory(error) bool { return false }

// driverFiles exist where an NVIDIA driver is loaded: on a host, in a container, under WSL.
var driverFiles = []string{"/proc/driver/nvidia/version", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"}

func unusedGPUHint() string {
	for _, path := range driverFiles {
		if _, err := os.Stat(path); err == nil {
			return "This host has an NVIDIA driver, but " + errCPUBuild.Error() + "."
		}
	}
	return ""
}
