// Package child runs a task in a second process of this program, under limits on memory and processor time.
// It is for libraries that untrusted input can send into an endless loop, a huge allocation, or a panic on a
// goroutine of their own, none of which a Go process survives.
package child

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/debug"
	"runtime/metrics"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/requant-project/requant/job"
)

const (
	taskVariable  = "REQUANT_CHILD_TASK"
	advicePrefix  = "on panic: "
	maxStackBytes = 32 << 20
	watchInterval = 10 * time.Millisecond
	// timePerByte is the processor time that a task is allowed in addition for each byte of output.
	timePerByte = 100 * time.Microsecond
)

// Task is work that runs in a child. Of the parent's environment, the child has only the library path.
type Task struct {
	Name string
	// Run writes its results to output. The text of its error reaches the parent as a refusal.
	Run    func(input *os.File, output io.Writer) error
	Memory uint64
	// Time is the processor time allowed before any output. Unlike wall time, it does not depend on the load.
	Time time.Duration
}

// Serve runs the task and exits if this process was started for it. The task's package calls it from init.
func (t Task) Serve() {
	if os.Getenv(taskVariable) != t.Name {
		return
	}
	debug.SetMaxStack(maxStackBytes)
	debug.SetMemoryLimit(int64(t.Memory / 2))
	output := new(countedOutput)
	go t.watch(output)
	if err := t.Run(os.Stdin, output); err != nil {
		fail("%v", err)
	}
	os.Exit(0)
}

func fail(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
	os.Exit(1)
}

// AdviseOnPanic gives the text to add to the task's error if any goroutine panics later. A task calls it at most once.
func AdviseOnPanic(advice string) { fmt.Fprintln(os.Stderr, advicePrefix+advice) }

// causeOf picks the reason for a child's failure from what it wrote to stderr.
func causeOf(stderr string) string {
	var advice string
	if rest, isAdvised := strings.CutPrefix(stderr, advicePrefix); isAdvised {
		advice, stderr, _ = strings.Cut(rest, "\n")
	}
	line, _, _ := strings.Cut(stderr, "\n")
	cause, isPanic := strings.CutPrefix(line, "panic: ")
	if isPanic && advice != "" {
		return fmt.Sprintf("%.120s; %s", cause, advice)
	}
	return strings.TrimPrefix(cause, "runtime: ")
}

type countedOutput struct{ bytes atomic.Int64 }

func (o *countedOutput) Write(data []byte) (int, error) {
	o.bytes.Add(int64(len(data)))
	return os.Stdout.Write(data)
}

func (t Task) watch(output *countedOutput) {
	memory := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	for range time.Tick(watchInterval) {
		metrics.Read(memory)
		if memory[0].Value.Uint64() > t.Memory {
			fail("it needs more than the limit of %s of memory", humanize.IBytes(t.Memory))
		}
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only on bad arguments
		allowed := t.Time + time.Duration(output.bytes.Load())*timePerByte
		if time.Duration(usage.Utime.Nano()+usage.Stime.Nano()) > allowed {
			fail("it runs for longer than the limit of %s", t.Time)
		}
	}
}

// Process is a running task. Reading it gives the task's output, and then its error or io.EOF.
type Process struct {
	output io.Reader
	stop   context.CancelFunc
	wait   func() error
}

// Start runs the task on input. The caller closes the process.
func (t Task) Start(ctx context.Context, input io.Reader) (*Process, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(ctx)
	command, stderr := exec.CommandContext(ctx, program), new(bytes.Buffer)
	command.Stdin, command.Stderr = input, stderr
	command.Env = []string{taskVariable + "=" + t.Name, "GOMAXPROCS=2"}
	output, err := command.StdoutPipe()
	if err == nil {
		err = command.Start()
	}
	if err != nil {
		stop()
		return nil, err
	}
	return &Process{output: output, stop: stop, wait: sync.OnceValue(func() error {
		err := command.Wait()
		if ctx.Err() != nil {
			return ctx.Err()
		}
		// If a signal ended the child, the input may not be at fault.
		if exit, failed := errors.AsType[*exec.ExitError](err); failed && exit.Exited() {
			return job.Refuse("%.400s", causeOf(stderr.String()))
		}
		return err
	})}, nil
}

func (p *Process) Read(buffer []byte) (int, error) {
	read, err := p.output.Read(buffer)
	if err == nil {
		return read, nil
	}
	if err := p.wait(); err != nil {
		return read, err
	}
	return read, io.EOF
}

// Close ends the child, whether or not it has finished.
func (p *Process) Close() {
	p.stop()
	_ = p.wait() // a failure matters only to a reader that gets as far as it
}
