package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

// gpuFlops is a rough rate of the forward pass on a data-centre GPU, for estimates.
const gpuFlops = 50e12

// GPUDriver is the part of package cuda that a worker needs.
type GPUDriver interface {
	Count() (int, error)
	Name(ordinal int) (string, error)
	Open(ordinal int) (tensor.Backend, error)
	// IsOutOfMemory tells a full GPU from a broken one.
	IsOutOfMemory(error) bool
}

type gpu struct {
	ordinal int
	choice  string
	name    string
	busy    atomic.Bool
}

// gpuPool hands out a worker's GPUs, each to one activity at a time.
type gpuPool struct {
	driver   GPUDriver
	all      []*gpu
	broken   atomic.Bool
	onBroken func(error)
}

func findGPUs(choice string) (*gpuPool, error) { return selectGPUs(hostDriver{}, choice) }

func selectGPUs(driver GPUDriver, choice string) (*gpuPool, error) {
	found := &gpuPool{driver: driver}
	if choice == "cpu" {
		return found, nil
	}
	count, err := driver.Count()
	if errors.Is(err, errCPUBuild) && choice == job.DefaultDevice {
		return found, nil
	}
	if err != nil {
		return nil, err
	}
	for ordinal := range count {
		name, err := driver.Name(ordinal)
		if err != nil {
			return nil, err
		}
		g := &gpu{ordinal: ordinal, choice: fmt.Sprintf("cuda:%d", ordinal)}
		g.name = fmt.Sprintf("%s (%s)", g.choice, name)
		if g.matches(choice) {
			found.all = append(found.all, g)
		}
	}
	if found.count() == 0 && choice != job.DefaultDevice {
		return nil, fmt.Errorf("there is no device %s: the NVIDIA driver sees %d GPUs", choice, count)
	}
	return found, nil
}

var errCPUBuild = errors.New(
	"this is the CPU build of requant; `make cuda` builds requant-cuda, which runs on NVIDIA GPUs")

func (g *gpu) matches(choice string) bool {
	return choice == job.DefaultDevice || choice == "cuda" || choice == g.choice
}

func (p *gpuPool) count() int { return len(p.all) }

func (p *gpuPool) names() (names []string) {
	for _, gpu := range p.all {
		names = append(names, gpu.name)
	}
	return names
}

func (p *gpuPool) Describe(choice string) (job.Device, error) {
	i := slices.IndexFunc(p.all, func(gpu *gpu) bool { return gpu.matches(choice) })
	if i < 0 {
		return job.Device{}, job.Refuse("the GPU worker has no %s, only %q; on a cluster, ask for --device cuda",
			choice, p.names())
	}
	return job.Device{Name: p.all[i].name, FlopsPerSecond: gpuFlops}, nil
}

func (p *gpuPool) Use(ctx context.Context, choice string, work func(*tensor.Device) error) error {
	gpu, err := p.acquire(ctx, choice)
	if err != nil {
		return err
	}
	defer gpu.busy.Store(false)
	backend, err := p.driver.Open(gpu.ordinal)
	if err == nil {
		err = runOn(backend, work)
	}
	if err != nil && ctx.Err() == nil && !job.IsRefusal(err) {
		p.checkHealth(gpu)
	}
	return err
}

// acquire reserves a GPU. It waits only when a job names a busy one, since the queue has one slot per GPU.
func (p *gpuPool) acquire(ctx context.Context, choice string) (*gpu, error) {
	if _, err := p.Describe(choice); err != nil {
		return nil, err
	}
	for !p.broken.Load() {
		for _, gpu := range p.all {
			if gpu.matches(choice) && gpu.busy.CompareAndSwap(false, true) {
				return gpu, nil
			}
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
	return nil, errors.New("a GPU has stopped working, and fails its self-test")
}

// checkHealth repeats a GPU's self-test after a failure. Some CUDA faults corrupt the
// process's context permanently, and a worker that continued would fail every job it took.
func (p *gpuPool) checkHealth(gpu *gpu) {
	if err := p.selfTest(gpu); err != nil && !p.driver.IsOutOfMemory(err) && !p.broken.Swap(true) {
		p.onBroken(err)
	}
}

// TestGPUs runs the self-test of every GPU, and says what it found.
func TestGPUs() (string, error) {
	gpus, err := findGPUs(job.DefaultDevice)
	if err != nil {
		return "", err
	}
	if gpus.count() == 0 {
		return cmp.Or(unusedGPUHint(), "none"), nil
	}
	for _, gpu := range gpus.all {
		if err := gpus.selfTest(gpu); err != nil {
			return "", err
		}
	}
	return strings.Join(gpus.names(), ", ") + ": self-test passed", nil
}

func (p *gpuPool) selfTest(gpu *gpu) error {
	backend, err := p.driver.Open(gpu.ordinal)
	if err != nil {
		return err
	}
	return backend.Close()
}
