//go:build cuda

package cuda

import (
	"cmp"
	"errors"
	"fmt"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/cublas"
	"github.com/requant-project/requant/cuda/internal/driver"
	"github.com/requant-project/requant/tensor"
)

// ErrNoDriver is the error of a host on which the NVIDIA driver's library cannot be loaded.
var ErrNoDriver = driver.ErrNotInstalled

// Count returns the number of visible GPUs. A working driver that sees none is no error.
func Count() (int, error) {
	switch err := driver.Init(); {
	case err == nil:
		return cu.NumDevices()
	case errors.Is(err, driver.ErrNoDevice):
		return 0, nil
	case errors.Is(err, ErrNoDriver):
		return 0, err
	default:
		return 0, fmt.Errorf("the NVIDIA driver does not start: %w", err)
	}
}

// Describe returns a GPU's name and the size of its memory, without opening it.
func Describe(ordinal int) (name string, memoryBytes int64, err error) {
	g, err := findGPU(ordinal)
	return g.name, g.memory, err
}

// Check says why a GPU cannot be used, as far as that shows without opening it.
func Check(ordinal int) error {
	g, err := findGPU(ordinal)
	if err != nil {
		return err
	}
	return g.checkRequirements()
}

// Open returns a back end on a GPU that has passed a self-test. The back end may
// be called from any OS thread, and several may be open at once, on one GPU too.
func Open(ordinal int) (tensor.Backend, error) {
	context, err := NewContext(ordinal)
	if err != nil {
		return nil, fmt.Errorf("opening cuda:%d: %w", ordinal, err)
	}
	return context.backend, nil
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

const (
	oldestDriver    driver.Version = 12000 // the version of the PTX
	oldestCuBLAS    driver.Version = 12000
	blackwellCuBLAS driver.Version = 12080

	// Major compute capabilities. Ampere is the first with BF16 tensor cores.
	ampere, blackwell = 8, 10
)

// checkRequirements refuses a driver, a GPU or a cuBLAS that cannot run the back end.
func (g gpu) checkRequirements() error {
	if version := driver.Version(cu.Version()); version < oldestDriver {
		return fmt.Errorf("the driver supports CUDA %v, and %v (driver 525) or newer is needed", version, oldestDriver)
	}
	major, majorErr := g.device.Attribute(cu.ComputeCapabilityMajor)
	minor, minorErr := g.device.Attribute(cu.ComputeCapabilityMinor)
	pools, poolsErr := g.device.Attribute(driver.MemoryPoolsSupported)
	switch err := cmp.Or(majorErr, minorErr, poolsErr); {
	case err != nil:
		return err
	case major < ampere:
		return fmt.Errorf("compute capability 8.0 (Ampere) or newer is needed, not %d.%d", major, minor)
	case pools == 0:
		return errors.New("the driver has no stream-ordered memory pools for it, as on a vGPU without unified memory")
	case major >= blackwell:
		return cublas.Load(blackwellCuBLAS)
	}
	return cublas.Load(oldestCuBLAS)
}
