package tensor

import (
	"cmp"
	"iter"
	"runtime/debug"
	"slices"
)

// Merging is what a back end may add if one small kernel leaves most of it idle. Device.ForEach uses it.
type Merging interface {
	// Hold makes the back end queue its kernels and reads, and call pause until Flush has issued them.
	// With nil it issues them at once again.
	Hold(pause func())
	// Flush issues at least one of the queued calls. It merges like kernels into one launch, and reads into one wait.
	Flush()
	// Room is the bytes that tasks may hold at once, beyond what is allocated now.
	Room() int
}

// task is a coroutine that runs one index of a ForEach.
type task struct {
	// resume runs the task until it pauses, and reports whether it has more to do.
	resume func() (struct{}, bool)
	yield  func(struct{}) bool
	// reserved is the bytes that it takes from the device's room.
	reserved int
}

// ForEach calls body for every index below count, each time in a scope of its own. The calls must not depend on
// their order, and each may hold about taskBytes of memory.
//
// The CPU makes them one after another. A GPU interleaves as many as fit: their like kernels share a launch, as
// under PyTorch's _foreach ops, and their reads share a wait. Only one runs at a time, so they need no locks.
func (d *Device) ForEach(count, taskBytes int, body func(i int)) {
	backend, merges := d.backend.(Merging)
	if !merges || count < 2 {
		for i := range count {
			d.within(func() { body(i) })
		}
		return
	}
	if d.task == nil {
		d.room = backend.Room()
		backend.Hold(d.pause)
		defer backend.Hold(nil)
	}
	var running []*task
	// A task that has paused cannot be abandoned, so the first panic waits for the others to end.
	var failure any
	for next := 0; len(running) > 0 || next < count && failure == nil; {
		for ; next < count && failure == nil && (len(running) == 0 || taskBytes <= d.room); next++ {
			t := d.newTask(next, body, &failure)
			if len(running) > 0 { // the caller has to allow for one task in any case
				t.reserved = taskBytes
				d.room -= taskBytes
			}
			running = append(running, t)
		}
		before := len(running)
		if running = slices.DeleteFunc(running, d.runToEnd); len(running) == before {
			d.pause()
		}
	}
	if failure != nil {
		panic(failure)
	}
}

func (d *Device) newTask(index int, body func(int), failure *any) *task {
	t, trapsFaults := &task{}, panicsOnFault()
	t.resume, _ = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if cause := recover(); *failure == nil {
				*failure = cause
			}
		}()
		debug.SetPanicOnFault(trapsFaults)
		t.yield = yield
		d.within(func() { body(index) })
	})
	return t
}

// runToEnd resumes a task, and reports whether it ended instead of pausing again.
func (d *Device) runToEnd(t *task) bool {
	defer d.restore(d.state)
	d.task = t
	if _, hasPaused := t.resume(); hasPaused {
		return false
	}
	d.room += t.reserved
	return true
}

// pause lets the other tasks run. When all have paused, the back end issues what they have queued.
func (d *Device) pause() {
	if d.task == nil {
		d.backend.(Merging).Flush()
		return
	}
	defer d.restore(d.state)
	d.task.yield(struct{}{})
}

func (d *Device) restore(s state) { d.state = s }

// Map is ForEach for a body that returns a value. A tensor among them needs Keep.
func Map[T any](d *Device, count, taskBytes int, body func(i int) T) []T {
	results := make([]T, count)
	d.ForEach(count, taskBytes, func(i int) { results[i] = body(i) })
	return results
}

// Try is ForEach for a body that can fail. It starts no call after a failure, and returns the first one as Scope does.
func (d *Device) Try(count, taskBytes int, body func(i int) error) error {
	return d.Scope(func() (first error) {
		d.ForEach(count, taskBytes, func(i int) {
			if first == nil {
				err := body(i)
				first = cmp.Or(first, err)
			}
		})
		return first
	})
}

// Together is ForEach over some functions that hold little memory. Reads that are made together share a wait.
func (d *Device) Together(bodies ...func()) { d.ForEach(len(bodies), 0, func(i int) { bodies[i]() }) }
