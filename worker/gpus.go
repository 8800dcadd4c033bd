package worker

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

const (
	// gpuFlops is a rough rate of the forward pass on a data-centre GPU, for estimates.
	gpuFlops = 50e12
	// trimDelay is how long an idle GPU keeps freed memory: longer than the pause between a job's activities.
	trimDelay = 5 * time.Second
)

// GPUDriver is the part of package cuda that a worker needs. Check and Open leave the GPU's name out of their errors.
type GPUDriver interface {
	Count() (int, error)
	Name(ordinal int) (string, error)
	// Check says why a GPU cannot be used, as far as that shows without opening it.
	Check(ordinal int) error
	// Open creates a context, and runs the GPU's self-test.
	Open(ordinal int) (GPUContext, error)
	// IsOutOfMemory tells a full GPU from a broken one.
	IsOutOfMemory(error) bool
}

// GPUContext is an open GPU.
type GPUContext interface {
	// Backend returns a back end whose Close leaves the context open.
	Backend() tensor.Backend
	// Trim hands freed memory back to the GPU.
	Trim() error
	Close() error
}

type gpu struct {
	ordinal int
	choice  string
	name    string

	// reserved is held by whoever uses the GPU, and guards the fields below.
	reserved sync.Mutex
	context  GPUContext // nil while the GPU is closed
	trim     *time.Timer
}

func (g *gpu) matches(choice string) bool {
	return choice == job.DefaultDevice || choice == "cuda" || choice == g.choice
}

// release ends a reservation. Unless another follows soon, the GPU then gets its memory back.
func (g *gpu) release() {
	defer g.reserved.Unlock()
	if g.trim != nil {
		g.trim.Stop()
	}
	g.trim = time.AfterFunc(trimDelay, func() {
		g.ifIdle(func() {
			if g.context != nil {
				_ = g.context.Trim() // if the GPU is broken, its next activity fails and has it checked
			}
		})
	})
}

func (g *gpu) ifIdle(do func()) {
	if g.reserved.TryLock() {
		defer g.reserved.Unlock()
		do()
	}
}

func (g *gpu) close() {
	if g.context != nil {
		_ = g.context.Close() // after a fault every call fails, and opening the GPU again shows why
		g.context = nil
	}
}

// gpuPool hands out a worker's GPUs, each to one activity at a time, and keeps them open in between.
type gpuPool struct {
	driver GPUDriver
	all    []*gpu
	// leftOut lists the GPUs that were asked for and cannot be used.
	leftOut []unusable
	// broken is set once a GPU of all has stopped working.
	broken   atomic.Pointer[error]
	onBroken func(error)
}

func (p *gpuPool) count() int { return len(p.all) }

func (p *gpuPool) isBroken() bool { return p.broken.Load() != nil }

func (p *gpuPool) names() []string { return namesOf(p.all) }

func namesOf(gpus []*gpu) (names []string) {
	for _, gpu := range gpus {
		names = append(names, gpu.name)
	}
	return names
}

// matching lists the GPUs of a choice, by their ordinals.
func (p *gpuPool) matching(choice string) []*gpu {
	return slices.DeleteFunc(slices.Clone(p.all), func(gpu *gpu) bool { return !gpu.matches(choice) })
}

func (p *gpuPool) Describe(choice string) (job.Device, error) {
	if gpus := p.matching(choice); len(gpus) > 0 {
		name, flops := strings.Join(namesOf(gpus), ", "), gpuFlops*float64(len(gpus))
		return job.Device{Name: name, FlopsPerSecond: flops, Hint: p.hint(choice)}, nil
	}
	if why := p.whyUnusable(choice); why != "" {
		return job.Device{}, job.Refuse("%s", why)
	}
	return job.Device{}, job.Refuse("the GPU worker has no %s, only %q; on a cluster, ask for --device cuda",
		choice, p.names())
}

// Use runs work on all the GPUs of a choice, except any that another program has filled.
func (p *gpuPool) Use(ctx context.Context, choice string, work func(tensor.Group) error) error {
	if _, err := p.Describe(choice); err != nil {
		return err
	}
	gpus := p.matching(choice)
	for _, gpu := range gpus {
		// All callers go by ordinal, so none waits for another that waits for it.
		if err := p.reserve(ctx, gpu); err != nil {
			return err
		}
		defer gpu.release()
	}
	backends, err := p.backendsOf(gpus)
	if err == nil {
		err = runOn(backends, work)
	}
	if err != nil && ctx.Err() == nil && !job.IsRefusal(err) {
		for _, gpu := range gpus {
			p.checkHealth(gpu)
		}
	}
	return err
}

// reserve waits for a GPU, which an activity that has timed out may still hold.
func (p *gpuPool) reserve(ctx context.Context, gpu *gpu) error {
	for !p.isBroken() {
		if gpu.reserved.TryLock() {
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
	return *p.broken.Load()
}

// backendsOf opens some reserved GPUs. It leaves out those that are full, unless all are.
func (p *gpuPool) backendsOf(gpus []*gpu) (backends []tensor.Backend, err error) {
	for _, gpu := range gpus {
		if cause := p.open(gpu); cause != nil {
			if err = fmt.Errorf("opening %s: %w", gpu.name, cause); !p.driver.IsOutOfMemory(cause) {
				return nil, err
			}
		}
	}
	for _, gpu := range gpus {
		if gpu.context != nil {
			backends, err = append(backends, gpu.context.Backend()), nil
		}
	}
	return backends, err
}

// open gives a reserved GPU a context, unless it has one.
func (p *gpuPool) open(gpu *gpu) error {
	if gpu.context != nil {
		return nil
	}
	opened, err := p.driver.Open(gpu.ordinal)
	if err == nil {
		gpu.context = opened
	}
	return err
}

// checkHealth opens a reserved GPU afresh after a failure, which repeats its self-test. Some CUDA faults
// corrupt the process's context permanently, and a worker that continued would fail every job it took.
func (p *gpuPool) checkHealth(gpu *gpu) {
	gpu.close()
	err := p.open(gpu)
	if err == nil || p.driver.IsOutOfMemory(err) {
		return
	}
	if err = fmt.Errorf("%s has stopped working: %w", gpu.name, err); p.broken.CompareAndSwap(nil, &err) {
		p.onBroken(err)
	}
}

// close releases the GPUs, except any that an activity still uses.
func (p *gpuPool) close() {
	for _, gpu := range p.all {
		gpu.ifIdle(gpu.close)
	}
}
