//go:build cuda

package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"slices"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/cublas"
	"github.com/requant-project/requant/cuda/internal/driver"
	"github.com/requant-project/requant/tensor"
)

// backend runs all kernels on one stream, in order. Only uploads use the other.
type backend struct {
	gpu
	merger
	context          cu.CUContext
	compute, uploads cu.Stream
	pool             driver.Pool
	blas             *cublas.Handle
	modules          map[string]cu.Module
	functions        map[kernel]cu.Function

	live    map[*buffer]struct{}
	retired []*buffer     // freed uploads whose memory queued kernels may still read, oldest first
	writer  *staging      // for Write
	lanes   chan *staging // idle ones, for Borrow

	indexFault *buffer // an I32 that a kernel sets when an index is out of range
	indexed    bool    // whether indexFault may have changed since the last Sync
	fault      error   // the first since the last Sync
	isBusy     bool    // whether any work has been queued since the last Sync

	capacity int64 // the bytes that a job may plan on

	// Tests lower these, to reach with small inputs what large ones reach.
	maxBlocks, slabBytes int

	undo []func() error // what Close releases, oldest first
}

func newBackend(g gpu) (*backend, error) {
	if err := g.checkRequirements(); err != nil {
		return nil, err
	}
	// The primary context is the one that cuBLAS expects, and back ends on one GPU share it.
	context, err := g.device.RetainPrimaryCtx()
	if err != nil {
		return nil, fmt.Errorf("creating a context: %w", err)
	}
	b := &backend{
		gpu:       g,
		context:   context,
		modules:   map[string]cu.Module{},
		functions: map[kernel]cu.Function{},
		live:      map[*buffer]struct{}{},
		lanes:     make(chan *staging, uploadLanes),
		maxBlocks: 1 << 20,
		slabBytes: 128 << 20,
		undo:      []func() error{g.device.ReleasePrimaryCtx},
	}
	for _, open := range []func() error{b.openQueues, b.loadModules, b.openStaging, b.openIndexFault, b.measureCapacity} {
		if err := b.inContext(open); err != nil {
			_ = b.Close() // a GPU that has faulted fails this too
			return nil, err
		}
	}
	return b, nil
}

func (b *backend) openQueues() (err error) {
	if b.pool, err = driver.OpenPool(b.device); err != nil {
		return fmt.Errorf("opening the memory pool: %w", err)
	}
	b.undo = append(b.undo, b.pool.Trim)
	for _, stream := range []*cu.Stream{&b.compute, &b.uploads} {
		if *stream, err = cu.MakeStream(cu.NonBlocking); err != nil {
			return fmt.Errorf("creating a stream: %w", err)
		}
		b.undo = append(b.undo, stream.Destroy)
	}
	if b.blas, err = cublas.Open(b.compute); err != nil {
		return err
	}
	b.undo = append(b.undo, b.blas.Close)
	return nil
}

// inContext runs driver calls. A context is current per OS thread, and goroutines move between those.
func (b *backend) inContext(calls func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cu.SetCurrentContext(b.context); err != nil {
		return err
	}
	return calls()
}

// fail keeps the first fault for the next Sync.
func (b *backend) fail(err error) {
	if b.fault == nil {
		b.fault = err
	}
}

// failure names the GPU and the action in a driver's error, if there is one.
func (g gpu) failure(action string, err error) error {
	if err == nil {
		return nil
	}
	return gpuError{g, fmt.Errorf("%s: %w", action, translate(err))}
}

// gpuError is a failure that names its GPU.
type gpuError struct {
	gpu   gpu
	cause error
}

func (e gpuError) Error() string { return fmt.Sprintf("%v: %v", e.gpu, e.cause) }
func (e gpuError) Unwrap() error { return e.cause }

// withoutName is for a caller that names the GPU itself.
func withoutName(err error) error {
	if named, isNamed := errors.AsType[gpuError](err); isNamed {
		return named.cause
	}
	return err
}

// translate gives running out of memory one error, whichever binding reported it.
func translate(err error) error {
	if errors.Is(err, cu.OutOfMemory) || errors.Is(err, driver.ErrOutOfMemory) {
		return ErrOutOfMemory
	}
	return err
}

// queue runs driver calls unless a fault is pending, after which their operands may not exist.
func (b *backend) queue(action string, calls func() error) {
	if b.fault == nil {
		b.isBusy = true
		b.fail(b.failure(action, b.inContext(calls)))
	}
}

func (b *backend) Name() string { return b.String() }

func (b *backend) Supports(dtype tensor.DType) bool { return dtype != tensor.F64 }

func (b *backend) Sync() error {
	b.fail(b.failure("running kernels", b.inContext(b.compute.Synchronize)))
	b.collectIndexFault()
	err := b.fault
	b.fault, b.isBusy = nil, false
	return err
}

func (b *backend) Close() error {
	if b.undo == nil {
		return nil
	}
	b.fault = nil
	for memory := range b.live {
		b.Free(memory)
	}
	errs := []error{b.fault}
	b.undo = append(b.undo, b.drain)
	for _, release := range slices.Backward(b.undo) {
		errs = append(errs, b.failure("closing", b.inContext(release)))
	}
	b.undo = nil
	return errors.Join(errs...)
}

// drain waits for both streams, so that all freed memory is back in the pool.
func (b *backend) drain() error {
	return errors.Join(b.uploads.Synchronize(), b.compute.Synchronize(), b.retire(0))
}
