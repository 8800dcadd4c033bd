package worker

import (
	"context"
	"errors"
	"runtime"

	"golang.org/x/sync/semaphore"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// flopsPerCore is a rough rate of the forward pass at each level, for estimates.
var flopsPerCore = map[simd.Level]float64{
	simd.Portable: 3e9, simd.AVX2: 50e9, simd.AVX512: 100e9, simd.AVX512BF16: 220e9,
}

// processor runs tensor work on the CPU, one job at a time: each uses every core,
// so a second would add to the memory and not to the speed.
type processor struct {
	name string
	lock *semaphore.Weighted // a mutex whose wait a context can cancel
}

func newProcessor() *processor {
	backend := cpu.Default()
	defer backend.Close()
	return &processor{name: backend.Name(), lock: semaphore.NewWeighted(1)}
}

func (p *processor) Describe(choice string) (job.Device, error) {
	device := job.Device{Name: p.name, FlopsPerSecond: flopsPerCore[simd.Best] * float64(runtime.GOMAXPROCS(0))}
	if choice != "cpu" {
		device.Hint = unusedGPUHint()
	}
	return device, nil
}

func (p *processor) Use(ctx context.Context, _ string, work func(*tensor.Device) error) error {
	if err := p.lock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.lock.Release(1)
	return runOn(cpu.Default(), work)
}

func runOn(backend tensor.Backend, work func(*tensor.Device) error) (err error) {
	device := tensor.NewDevice(backend)
	defer func() { err = errors.Join(err, device.Close()) }()
	return device.Scope(func() error { return work(device) })
}

// DescribeDevice says what a worker on this host would use for a choice of device.
func DescribeDevice(choice string) (job.Device, error) {
	gpus, err := findGPUs(choice)
	if err != nil {
		return job.Device{}, err
	}
	if gpus.count() > 0 {
		return gpus.Describe(choice)
	}
	return newProcessor().Describe(choice)
}
