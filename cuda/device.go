//go:build cuda

package cuda

import (
	"errors"
	"fmt"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/driver"
	"github.com/requant-project/requant/tensor"
)

const (
	oldestDriver       = 12000 // CUDA 12.0, the version of the PTX
	oldestComputeMajor = 8     // the first with BF16 tensor cores
)

// Count returns the number of visible GPUs. A working driver that sees none is no error.
func Count() (int, error) {
	if err := driver.Init(); errors.Is(err, driver.ErrNoDevice) {
		return 0, nil
	} else if err != nil {
		return 0, fmt.Errorf("the NVIDIA driver does not start: %w", err)
	}
	return cu.NumDevices()
}

// Describe returns a GPU's name and the size of its memory, without opening it.
func Describe(ordinal int) (name string, memoryBytes int64, err error) {
	g, err := findGPU(ordinal)
	return g.name, g.memory, err
}

// Open returns a back end on a GPU that has passed a self-test. The back end may
// be called from any OS thread, and several may be open at once, on one GPU too.
func Open(ordinal int) (tensor.Backend, error) {
	g, err := findGPU(ordinal)
	if err != nil {
		return nil, err
	}
	b, err := newBackend(g)
	if err != nil {
		return nil, g.failure("opening", err)
	}
	if err := selfTest(b); err != nil {
		return nil, errors.Join(fmt.Errorf("%v failed its self-test: %w", g, err), b.Close())
	}
	return b, nil
}

type gpu struct {
	device  cu.Device
	ordinal int
	name    string
	memory  int64
}

func (g gpu) String() string { return fmt.Sprintf("cuda:%d (%s)", g.ordinal, g.name) }

func findGPU(ordinal int) (gpu, error) {
	count, err := Count()
	switch {
	case err != nil:
		return gpu{}, err
	case count == 0:
		return gpu{}, errors.New(
			"the NVIDIA driver sees no GPU: check nvidia-smi, CUDA_VISIBLE_DEVICES and a container's --gpus")
	case ordinal < 0 || ordinal >= count:
		return gpu{}, fmt.Errorf("there is no cuda:%d: the last visible GPU is cuda:%d", ordinal, count-1)
	}
	g := gpu{ordinal: ordinal}
	if g.device, err = cu.GetDevice(ordinal); err == nil {
		g.name, err = g.device.Name()
	}
	if err == nil {
		g.memory, err = g.device.TotalMem()
	}
	if err != nil {
		return gpu{}, fmt.Errorf("cuda:%d: %w", ordinal, err)
	}
	return g, nil
}

// checkVersions refuses a driver or a GPU that cannot run the PTX.
func (g gpu) checkVersions() error {
	if version := cu.Version(); version < oldestDriver {
		return fmt.Errorf("the driver supports CUDA %d.%d, and 12.0 (driver 525) or newer is needed",
			version/1000, version%1000/10)
	}
	major, err := g.device.Attribute(cu.ComputeCapabilityMajor)
	if err == nil && major < oldestComputeMajor {
		return fmt.Errorf("its compute capability is %d.x, and 8.0 (Ampere) or newer is needed", major)
	}
	return err
}
