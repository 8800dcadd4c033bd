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

// Count returns the number of visible cards. A working driver that sees none is no error.
func Count() (int, error) {
	if err := driver.Init(); errors.Is(err, driver.ErrNoDevice) {
		return 0, nil
	} else if err != nil {
		return 0, fmt.Errorf("the NVIDIA driver does not start: %w", err)
	}
	return cu.NumDevices()
}

// Describe returns a card's name and the size of its memory, without opening it.
func Describe(ordinal int) (name string, memoryBytes int64, err error) {
	c, err := findCard(ordinal)
	return c.name, c.memory, err
}

// Open returns a back end on a card that has passed a self-test. The back end may
// be called from any OS thread, and several may be open at once, on one card too.
func Open(ordinal int) (tensor.Backend, error) {
	c, err := findCard(ordinal)
	if err != nil {
		return nil, err
	}
	b, err := newBackend(c)
	if err != nil {
		return nil, c.failure("opening", err)
	}
	if err := selfTest(b); err != nil {
		return nil, errors.Join(fmt.Errorf("%v failed its self-test: %w", c, err), b.Close())
	}
	return b, nil
}

type card struct {
	device  cu.Device
	ordinal int
	name    string
	memory  int64
}

func (c card) String() string { return fmt.Sprintf("cuda:%d (%s)", c.ordinal, c.name) }

func findCard(ordinal int) (card, error) {
	count, err := Count()
	switch {
	case err != nil:
		return card{}, err
	case count == 0:
		return card{}, errors.New("the NVIDIA driver sees no card: check nvidia-smi, CUDA_VISIBLE_DEVICES and a container's --gpus")
	case ordinal < 0 || ordinal >= count:
		return card{}, fmt.Errorf("there is no cuda:%d: the last visible card is cuda:%d", ordinal, count-1)
	}
	c := card{ordinal: ordinal}
	if c.device, err = cu.GetDevice(ordinal); err == nil {
		c.name, err = c.device.Name()
	}
	if err == nil {
		c.memory, err = c.device.TotalMem()
	}
	if err != nil {
		return card{}, fmt.Errorf("cuda:%d: %w", ordinal, err)
	}
	return c, nil
}

// checkVersions refuses a driver or a card that cannot run the PTX.
func (c card) checkVersions() error {
	if version := cu.Version(); version < oldestDriver {
		return fmt.Errorf("the driver supports CUDA %d.%d, and 12.0 (driver 525) or newer is needed", version/1000, version%1000/10)
	}
	major, err := c.device.Attribute(cu.ComputeCapabilityMajor)
	if err == nil && major < oldestComputeMajor {
		return fmt.Errorf("its compute capability is %d.x, and 8.0 (Ampere) or newer is needed", major)
	}
	return err
}
