// Package cpu is the tensor back end for the host's processors.
//
// Every operation is written once, generic over the type it computes in, on top of the
// vector loops in internal/kernel. Threads share out outputs, never the terms of a sum, so
// results do not depend on their number. Work is finished when a method returns.
package cpu

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// Options choose how much of the processor a Backend uses.
type Options struct {
	// Threads is the most goroutines that work at once. Zero means GOMAXPROCS.
	Threads int
	// Level is the widest instruction set to use, capped at simd.Best. Zero is portable Go.
	Level simd.Level
}

// Backend implements tensor.Backend. Close it to return its memory to the system.
type Backend struct {
	level  simd.Level
	team   *team
	pool   pool
	single engine[float32]
	double engine[float64]
	fault  error
}

var (
	_ tensor.Backend            = (*Backend)(nil)
	_ tensor.AttentionGradients = (*Backend)(nil)
)

// engine runs the operations that compute in T.
type engine[T kernel.Float] struct {
	*kernel.Set[T]
	level  simd.Level
	team   *team
	pool   *pool
	native tensor.DType // the dtype that stores a T
}

// New returns a back end with the given options.
func New(options Options) *Backend {
	level := min(options.Level, simd.Best)
	b := &Backend{level: level, team: newTeam(cmp.Or(max(options.Threads, 0), runtime.GOMAXPROCS(0)))}
	b.single = engine[float32]{kernel.For(level), level, b.team, &b.pool, tensor.F32}
	b.double = engine[float64]{kernel.Portable[float64](), level, b.team, &b.pool, tensor.F64}
	return b
}

// Default returns a back end on every core, with the best instruction set.
func Default() *Backend { return New(Options{Level: simd.Best}) }

// Name gives the instruction set and the number of threads.
func (b *Backend) Name() string {
	if b.team.size() == 1 {
		return fmt.Sprintf("cpu (%s, 1 core)", b.level)
	}
	return fmt.Sprintf("cpu (%s, %d cores)", b.level, b.team.size())
}

// Supports holds for every dtype.
func (b *Backend) Supports(dtype tensor.DType) bool { return dtype <= tensor.Bool }

// Sync returns the first fault since one was last returned.
func (b *Backend) Sync() error {
	fault := b.fault
	b.fault = nil
	return fault
}

// Close releases all memory, that of buffers not yet freed included.
func (b *Backend) Close() error { return b.pool.close() }

// keepFault turns a panic of the operation that defers it into the kept fault. Its argument
// is the result of trapFaults.
func (b *Backend) keepFault(op string, trapped bool) {
	debug.SetPanicOnFault(trapped)
	cause := recover()
	if cause == nil || b.fault != nil {
		return
	}
	switch cause := cause.(type) {
	case interface{ Addr() uintptr }:
		b.fault = fmt.Errorf("cpu: %s: memory fault: a mapped file was truncated or became unreadable", op)
	case error:
		b.fault = fmt.Errorf("cpu: %s: %w", op, cause)
	default:
		b.fault = fmt.Errorf("cpu: %s: %v", op, cause)
	}
}

// trapFaults makes a bad memory access by this goroutine a panic, and returns the old setting.
func trapFaults() bool { return debug.SetPanicOnFault(true) }
