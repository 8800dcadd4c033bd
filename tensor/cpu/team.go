package cpu

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// taskElements is about the least work that is worth handing to another thread.
	taskElements = 1 << 15
	// spinTime is how long a thread polls before it gives up its core. Waking a core takes
	// longer than many operations do, and a model issues them back to back.
	spinTime = 200 * time.Microsecond
)

// team runs tasks on the calling goroutine and on helpers, which exit once they fall idle.
type team struct {
	scratches []scratch // one for each goroutine of a job; the caller has the first
	current   atomic.Pointer[job]
	helpers   atomic.Int32
}

// job is one parallel loop.
type job struct {
	tasks      int
	work       func(s *scratch, task int)
	seated     atomic.Int32
	started    atomic.Int64
	unfinished atomic.Int64
	done       chan struct{}
	failure    atomic.Pointer[any]
}

func newTeam(size int) *team { return &team{scratches: make([]scratch, size)} }

func (t *team) size() int { return len(t.scratches) }

// each calls work for every task and waits. A task's panic is raised again in the caller.
func (t *team) each(tasks int, work func(s *scratch, task int)) {
	if tasks == 1 || t.size() == 1 {
		t.scratches[0].reset()
		t.scratches[0].each(tasks, work)
		return
	}
	j := &job{tasks: tasks, work: work, done: make(chan struct{})}
	j.unfinished.Store(int64(tasks))
	t.current.Store(j)
	for int(t.helpers.Load()) < min(tasks, t.size())-1 {
		t.helpers.Add(1)
		go t.help()
	}
	j.drain(&t.scratches[0])
	if !poll(func() bool { return j.unfinished.Load() == 0 }) {
		<-j.done
	}
	t.current.Store(nil)
	if failure := j.failure.Load(); failure != nil {
		panic(*failure)
	}
}

// split shares out items that cost about so many elements each, in ranges.
func (t *team) split(items, cost int, work func(s *scratch, from, to int)) {
	step := max(ceilDiv(taskElements, cost), items/(8*t.size()))
	t.each(ceilDiv(items, step), func(s *scratch, task int) {
		work(s, task*step, min(items, (task+1)*step))
	})
}

func (t *team) help() {
	trapFaults()
	var last, next *job
	posted := func() bool {
		next = t.current.Load()
		return next != nil && next != last
	}
	for {
		if !poll(posted) {
			t.helpers.Add(-1)
			// A job that was posted just now relies on this helper, unless it started another one.
			if !posted() {
				return
			}
			if int(t.helpers.Add(1)) >= t.size() {
				t.helpers.Add(-1)
				return
			}
		}
		if seat := int(next.seated.Add(1)); seat < t.size() {
			next.drain(&t.scratches[seat])
		}
		last = next
	}
}

// poll reports whether ready came to hold within spinTime.
func poll(ready func() bool) bool {
	for start := time.Now(); time.Since(start) < spinTime; runtime.Gosched() {
		for range 4096 {
			if ready() {
				return true
			}
		}
	}
	return false
}

func (j *job) drain(s *scratch) {
	for task := int(j.started.Add(1)) - 1; task < j.tasks; task = int(j.started.Add(1)) - 1 {
		j.run(s, task)
	}
}

func (j *job) run(s *scratch, task int) {
	defer func() {
		if cause := recover(); cause != nil {
			failure := cause // only this copy escapes to the heap
			j.failure.CompareAndSwap(nil, &failure)
		}
		if j.unfinished.Add(-1) == 0 {
			close(j.done)
		}
	}()
	s.reset()
	j.work(s, task)
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func roundUp(a, multiple int) int { return ceilDiv(a, multiple) * multiple }
