package main

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.temporal.io/sdk/contrib/envconfig"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/worker"
)

// asProgram makes the test binary run as requant, which saves linking the server twice.
const asProgram = "REQUANT_TEST_AS_PROGRAM"

// deadline ends a wait for something that is never going to happen. It is no timing assertion.
const deadline = 5 * time.Minute

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
	}
	os.Exit(m.Run())
}

func must[T any](value T, err error) func(testing.TB) T { return modeltest.Must(value, err) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sandbox is a user with a folder of their own, and nothing of the real environment.
type sandbox struct {
	t   testing.TB
	dir string
	env map[string]string
}

// newSandbox also makes a test parallel.
func newSandbox(t testing.TB) *sandbox {
	if test, isTest := t.(*testing.T); isTest {
		test.Parallel()
	}
	s := &sandbox{t: t, dir: must(filepath.EvalSymlinks(t.TempDir()))(t)}
	s.env = map[string]string{
		asProgram: "1", "PATH": os.Getenv("PATH"), "HOME": s.path("home"), "REQUANT_HOME": s.path("state"),
		"HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true", "TEMPORAL_VERSION_CHECK_DISABLED": "1",
		"CUDA_VISIBLE_DEVICES": "",
	}
	return s
}

func (s *sandbox) path(names ...string) string {
	return filepath.Join(append([]string{s.dir}, names...)...)
}

// LookupEnv and Environ let the SDK's envconfig read the sandbox's variables.
func (s *sandbox) LookupEnv(name string) (string, bool) {
	value, found := s.env[name]
	return value, found
}

func (s *sandbox) Environ() (variables []string) {
	for name, value := range s.env {
		variables = append(variables, name+"="+value)
	}
	return variables
}

// connect dials the server that the sandbox's variables name.
func (s *sandbox) connect() *worker.Connection {
	options := must(envconfig.LoadClientOptions(envconfig.LoadClientOptionsRequest{DisableFile: true, EnvLookup: s}))(s.t)
	if options.HostPort == "" {
		s.t.Fatal("the sandbox has no server")
	}
	connection := must(worker.Connect(s.t.Context(), options, slog.New(slog.DiscardHandler)))(s.t)
	s.t.Cleanup(connection.Close)
	return connection
}

// output is what a process has written so far.
type output struct {
	mutex sync.Mutex
	text  bytes.Buffer
}

func (o *output) Write(data []byte) (int, error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return o.text.Write(data)
}

func (o *output) String() string {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return o.text.String()
}

// process is a program that a test has started, and that ends with the test at the latest.
type process struct {
	t              testing.TB
	command        *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
}

// launch starts any program in the sandbox.
func (s *sandbox) launch(program string, args ...string) *process {
	s.t.Helper()
	p := &process{t: s.t, command: exec.Command(program, args...), exited: make(chan struct{})}
	p.command.Dir, p.command.Env, p.command.Stdout, p.command.Stderr = s.dir, s.Environ(), &p.stdout, &p.stderr
	p.command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(s.t, p.command.Start())
	go func() {
		_ = p.command.Wait() // the status is in ProcessState
		close(p.exited)
	}()
	s.t.Cleanup(p.kill)
	return p
}

// start starts requant.
func (s *sandbox) start(args ...string) *process {
	s.t.Helper()
	return s.launch(must(os.Executable())(s.t), args...)
}

// run runs requant, which must exit with a status.
func (s *sandbox) run(status int, args ...string) *process {
	s.t.Helper()
	return s.start(args...).exits(status)
}

func (p *process) String() string {
	return strings.Join(p.command.Args[1:], " ") + "\nstdout: " + p.stdout.String() + "\nstderr: " + p.stderr.String()
}

func (p *process) signal(signal syscall.Signal) *process {
	_ = p.command.Process.Signal(signal) // it may have exited
	return p
}

func (p *process) kill() { <-p.signal(syscall.SIGKILL).exited }

func (p *process) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

func (p *process) exits(status int) *process {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(deadline):
		p.t.Fatalf("still running: %v", p)
	}
	if got := p.command.ProcessState.ExitCode(); got != status {
		p.t.Fatalf("exit status %d, want %d: %v", got, status, p)
	}
	return p
}

// says waits until the process has written each of some texts, to either stream.
func (p *process) says(texts ...string) *process {
	p.t.Helper()
	for _, text := range texts {
		p.until("say "+text, func() bool { return strings.Contains(p.stdout.String()+p.stderr.String(), text) })
	}
	return p
}

// until waits for something that the process must bring about before it exits.
func (p *process) until(what string, happened func() bool) {
	p.t.Helper()
	for start := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		exited := p.hasExited()
		if happened() {
			return
		}
		if exited || time.Since(start) > deadline {
			p.t.Fatalf("did not %s: %v", what, p)
		}
	}
}

// decode reads the one JSON document on a process's stdout.
func decode[T any](p *process) (document T) {
	p.t.Helper()
	if err := json.Unmarshal([]byte(p.stdout.String()), &document); err != nil {
		p.t.Fatalf("%v: %v", err, p)
	}
	return document
}

// serve starts `requant serve`, and points the sandbox's variables at it.
func (s *sandbox) serve(flags ...string) *process {
	s.t.Helper()
	delete(s.env, "TEMPORAL_ADDRESS") // with one, it would serve only the UI
	server := s.start(append([]string{"serve", "--json", "--listen", "127.0.0.1:0"}, flags...)...)
	server.until("get ready", func() bool { return json.Valid([]byte(server.stdout.String())) })
	for name, value := range decode[struct{ Environment map[string]string }](server).Environment {
		s.env[name] = value
	}
	return server
}

// worker starts a worker that may use the sandbox and the sample. Its steps move on soon after a kill.
func (s *sandbox) worker(flags ...string) *process {
	s.t.Helper()
	command := []string{"worker", "--allow", s.dir, "--allow", sample, "--heartbeat-timeout", "5s"}
	return s.start(append(command, flags...)...).says("Worker started")
}

// submit runs a command with --detach, and returns the job's id.
func (s *sandbox) submit(args ...string) string {
	s.t.Helper()
	return decode[client.Ref](s.run(0, append(args, "--detach", "--json")...)).ID
}

// await waits until a job stands as wanted.
func (s *sandbox) await(jobs *client.Client, id string, wanted func(*client.Snapshot) bool) *client.Snapshot {
	s.t.Helper()
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		snapshot := must(jobs.Status(s.t.Context(), client.Ref{ID: id}))(s.t)
		if wanted(snapshot) {
			return snapshot
		}
		if snapshot.State != client.StateRunning || time.Since(start) > deadline {
			s.t.Fatalf("the job did not get where it should: %s", must(json.Marshal(snapshot))(s.t))
		}
	}
}
