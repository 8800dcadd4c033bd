//go:build cuda

package cuda

import (
	"errors"
	"fmt"
	"maps"

	"github.com/requant-project/requant/tensor"
)

// Context is an open GPU, with its streams, cuBLAS handle and compiled kernels. It serves one back end
// after another, so that these are set up once. It belongs to one goroutine at a time, on any OS thread.
type Context struct {
	backend *backend
	own     map[*buffer]struct{} // what the back end allocated for itself when it opened
}

// NewContext opens a GPU and runs its self-test. Its error gives the cause, and leaves naming the GPU to the caller.
func NewContext(ordinal int) (*Context, error) {
	g, err := findGPU(ordinal)
	if err != nil {
		return nil, err
	}
	b, err := newBackend(g)
	if err != nil {
		return nil, translate(withoutName(err))
	}
	c := &Context{backend: b, own: maps.Clone(b.live)}
	if err := selfTest(b); err != nil {
		_ = b.Close() // a GPU that has faulted fails this too
		return nil, fmt.Errorf("it failed its self-test: %w", withoutName(err))
	}
	return c, nil
}

// Backend returns a back end whose Close frees its buffers and leaves the context open.
// It must be closed before the context is used again.
func (c *Context) Backend() tensor.Backend { return &lease{c.backend, c.own} }

// Trim hands the memory that the pool keeps for reuse back to the GPU, as torch.cuda.empty_cache does.
func (c *Context) Trim() error {
	b := c.backend
	return b.failure("releasing memory", b.inContext(b.pool.Trim))
}

// Close releases everything that the context holds.
func (c *Context) Close() error { return c.backend.Close() }

// lease is one use of a context's back end.
type lease struct {
	*backend
	own map[*buffer]struct{}
}

func (l *lease) Close() error {
	_ = l.Sync() // the fault of work that nobody waited for must not reach the next user
	for memory := range l.live {
		if _, isOwn := l.own[memory]; !isOwn {
			l.Free(memory)
		}
	}
	err := errors.Join(l.fault, l.failure("closing", l.inContext(l.drain)))
	l.fault = nil
	return err
}
