package worker

import (
	"cmp"
	"context"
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
	gpus *gpuPool            // which say why they are not used instead
}

func newProcessor(gpus *gpuPool) *processor {
	backend := cpu.Default()
	defer backend.Close()
	return &processor{name: backend.Name(), lock: semaphore.NewWeighted(1), gpus: gpus}
}

func (p *processor) Describe(choice string) (job.Device, error) {
	flops := flopsPerCore[simd.Best] * float64(runtime.GOMAXPROCS(0))
	return job.Device{Name: p.name, FlopsPerSecond: flops, Hint: p.gpus.hint(choice)}, nil
}

func (p *processor) Use(ctx context.Context, _ string, work func(tensor.Group) error) error {
	if err := p.lock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.lock.Release(1)
	return runOn([]tensor.Backend{cpu.Default()}, work)
}

func runOn(backends []tensor.Backend, work func(tensor.Group) error) (err error) {
	var group tensor.Group
	for _, backend := range backends {
		device := tensor.NewDevice(backend)
		defer func() { err = cmp.Or(err, device.Close()) }()
		group = append(group, device)
	}
	return group.Scope(func() error { return work(group) })
}
