package memory

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// When an allocation fails, the Go runtime prints every goroutine and exits with status 2, and nothing in
// the process can stop it. So a process whose allocations can fail runs itself again as a child, and reads
// what the child's runtime prints. The child's own messages bypass it, on a copy of the real stderr.
const (
	childVariable = "REQUANT_SUPERVISED"
	realStderr    = 3
	// forwarded stands for SIGINT and SIGTERM in the child. It ignores those, since a terminal
	// or systemd sends them to both processes, and a second signal would mean "stop at once".
	forwarded = syscall.SIGUSR1
)

// ErrExhausted says that the child ran out of memory.
var ErrExhausted = errors.New("out of memory")

// exhaustion matches the runtime's ways to say so. A thread fails to start when there is no room for its stack.
var exhaustion = regexp.MustCompile(`(?m)^(fatal error|runtime(/cgo)?): .*(out of memory|annot allocate memory|pthread_create failed)`)

// CanRunOut reports whether an allocation can fail, as under ulimit -d or -v or with strict overcommit.
// Otherwise the kernel kills a process that takes too much, and the runtime prints nothing.
func CanRunOut() bool {
	if rlimit(unix.RLIMIT_DATA) != Unlimited || rlimit(unix.RLIMIT_AS) != Unlimited {
		return true
	}
	mode, _ := os.ReadFile("/proc/sys/vm/overcommit_memory") // without /proc, assume the default
	return bytes.HasPrefix(mode, []byte("2"))
}

// Attach reports whether Supervise started this process. If so it points os.Stderr at the real
// stderr, and returns the signal that asks the process to stop.
func Attach() (stop os.Signal, supervised bool) {
	if os.Getenv(childVariable) == "" {
		return nil, false
	}
	os.Unsetenv(childVariable)
	signal.Ignore(os.Interrupt, syscall.SIGTERM)
	syscall.CloseOnExec(realStderr)
	runtimeStderr, os.Stderr = os.Stderr, os.NewFile(realStderr, "/dev/stderr")
	return forwarded, true
}

// runtimeStderr keeps the garbage collector from closing descriptor 2.
var runtimeStderr *os.File //nolint:unused // it is held, and never read

// Supervise runs this program again, and returns its exit status or ErrExhausted. The child calls Attach.
func Supervise() (status int, err error) {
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
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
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
	if !child.ProcessState.Success() && exhaustion.Match(crash.Bytes()) {
		return 0, ErrExhausted
	}
	_, _ = crash.WriteTo(os.Stderr) // there is nowhere else to report it
	if ended := child.ProcessState.Sys().(syscall.WaitStatus); ended.Signaled() {
		return 128 + int(ended.Signal()), nil
	}
	return child.ProcessState.ExitCode(), nil
}
