// Package supervisor makes running out of memory a failure like any other: one line, and exit status 1.
//
// When an allocation fails, the Go runtime prints every goroutine and exits with status 2, and nothing in
// the process can stop it. So a process whose allocations can fail runs itself again as a child, and reads
// what the child's runtime prints. The child's own messages bypass it, on a copy of the real stderr.
// This happens in init, and with few imports, because Temporal's initializers can run out of memory too.
package supervisor

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"runtime"
	"slices"
	"syscall"

	"github.com/requant-project/requant/internal/memory"
	"github.com/requant-project/requant/job"
)

const (
	childVariable = "REQUANT_SUPERVISED"
	realStderr    = 3
	// forwarded stands for SIGINT and SIGTERM in the child. It ignores those, since a terminal
	// or systemd sends them to both processes, and a second signal would mean "stop at once".
	forwarded = syscall.SIGUSR1
)

// StopSignals are the signals that ask this process to stop.
var StopSignals = []os.Signal{os.Interrupt, syscall.SIGTERM}

// runtimeStderr keeps the garbage collector from closing descriptor 2 in the child.
var runtimeStderr = os.Stderr

func init() {
	if os.Getenv(childVariable) != "" {
		becomeChild()
		return
	}
	if !memory.AllocationsCanFail() {
		return
	}
	status, err := supervise()
	if err != nil {
		status = 1
		fmt.Fprintln(runtimeStderr, "requant:", err)
		if slices.Contains(os.Args, "--json") {
			failure := map[string]any{"passed": false, "error": err.Error()}
			_ = json.NewEncoder(os.Stdout).Encode(failure) // the exit status reports the failure anyway
		}
	}
	os.Exit(status)
}

func becomeChild() {
	os.Unsetenv(childVariable)
	signal.Ignore(StopSignals...)
	StopSignals = []os.Signal{forwarded}
	syscall.CloseOnExec(realStderr)
	os.Stderr = os.NewFile(realStderr, "/dev/stderr")
}

// isOutOfMemory recognizes the runtime's out-of-memory messages.
// A thread fails to start when there is no room for its stack.
func isOutOfMemory(crash []byte) bool {
	const reported = `(?m)^(fatal error|runtime(/cgo)?): .*(out of memory|annot allocate memory|pthread_create failed)`
	// The garbage collector does not check the allocation of its queue, and writes through the nil pointer.
	const unchecked = `addr=0x0\n\ngoroutine .*\nruntime\.\(\*spanQueue\)\.tryDrain\(`
	return regexp.MustCompile(reported + "|" + unchecked).Match(crash)
}

func errOutOfMemory() error {
	under := ""
	if limit := memory.ProcessLimit(); limit.Bytes != memory.Unlimited {
		under = " under " + limit.Source
	}
	return fmt.Errorf("out of memory%s: %s. Finished shards are kept", under, job.MemoryAdvice)
}

// supervise runs this program again, and returns its exit status.
func supervise() (status int, err error) {
	program, err := os.Executable()
	if err != nil {
		return 0, err
	}
	var crash bytes.Buffer
	child := &exec.Cmd{
		Path: program, Args: os.Args, Env: append(os.Environ(), childVariable+"=1"),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: &crash, ExtraFiles: []*os.File{os.Stderr},
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	}
	runtime.LockOSThread() // Pdeathsig fires when the thread that started the child ends
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, StopSignals...)
	if err := child.Start(); err != nil {
		return 0, err
	}
	go func() {
		<-signals
		signal.Stop(signals)                // a second signal kills this process, and so the child
		_ = child.Process.Signal(forwarded) // it may have exited
	}()
	if err := child.Wait(); child.ProcessState == nil {
		return 0, err
	}
	if !child.ProcessState.Success() && isOutOfMemory(crash.Bytes()) {
		return 0, errOutOfMemory()
	}
	_, _ = crash.WriteTo(os.Stderr) // there is nowhere else to report it
	if ended := child.ProcessState.Sys().(syscall.WaitStatus); ended.Signaled() {
		return 128 + int(ended.Signal()), nil
	}
	return child.ProcessState.ExitCode(), nil
}
