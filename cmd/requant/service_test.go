package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	historypb "go.temporal.io/api/history/v1"
	temporalclient "go.temporal.io/sdk/client"
	"google.golang.org/protobuf/proto"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/worker"
	"github.com/requant-project/requant/worker/embedded"
	"github.com/requant-project/requant/worker/local"
)

// bareServer starts a server with no worker in the test's own process.
func (s *sandbox) bareServer() *worker.Connection {
	home := local.Home(s.path("bare"))
	check(s.t, os.Mkdir(string(home), 0o700))
	server := must(embedded.Start(embedded.Options{Identity: must(home.Identity(s.t.Context()))(s.t),
		LogLevel: "fatal"}))(s.t)
	s.t.Cleanup(func() { check(s.t, server.Stop()) })
	check(s.t, home.Announce(s.t.Context(), server.Address))
	for _, variable := range home.Environment() {
		s.env[variable[0]] = variable[1]
	}
	return s.connect()
}

// submitRaw starts a conversion as any other client of Temporal would.
func (s *sandbox) submitRaw(connection *worker.Connection, id string, request map[string]any) client.Ref {
	options := temporalclient.StartWorkflowOptions{ID: id, TaskQueue: job.Queue}
	return client.Ref{ID: id,
		Run: must(connection.ExecuteWorkflow(s.t.Context(), options, job.WorkflowConvert, request))(s.t).GetRunID()}
}

func (s *sandbox) history(connection *worker.Connection, ref client.Ref) *historypb.History {
	history := &historypb.History{}
	for events := connection.GetWorkflowHistory(s.t.Context(), ref.ID, ref.Run, false,
		enumspb.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT); events.HasNext(); {
		history.Events = append(history.Events, must(events.Next())(s.t))
	}
	return history
}

func TestDetachAttachListAndCancel(t *testing.T) {
	s := newSandbox(t)
	hub := s.heldHub()
	server := s.serve()
	s.run(0, "jobs").says("no jobs yet")
	s.run(exitFailed, "status", "nobody").says("no such job")
	command := conversion(hubModel, "out", "nf4")
	id := s.submit(command...)
	hub.holds(server)
	s.run(0, "status", id).says("running", "plan", s.path("out"))
	s.refuses(conversion(hubModel, "out", "bf16"), "claimed by job "+id)
	s.start(command...).says("Following job " + id).signal(syscall.SIGINT).exits(exitFailed).says("requant cancel " + id)

	follower := s.start(command...).says("Following")
	s.run(0, "cancel", id).says("was cancelled")
	follower.exits(exitFailed).says("cancelled")
	absent(t, s.path("out"), workFolder(s.path("out")))
	s.run(exitFailed, "cancel", id).says("not running")

	hub.release()
	s.run(0, "status", s.submit(command...), "--wait").says("published " + s.path("out"))
	if snapshot := decode[client.Snapshot](s.run(0, "status", id, "--json")); snapshot.State != client.StatePassed ||
		snapshot.Result.Output != s.path("out") {
		t.Errorf("status gives %+v", snapshot)
	}
	s.run(exitGate, briefly("validate", sample, "out", "--max-kl", "0")...)
	connection := s.connect()
	server.until("list three ended jobs", func() bool {
		var states []client.State
		for _, listed := range must(listJobs(t.Context(), client.New(connection), 10))(t) {
			states = append(states, listed.State)
		}
		return fmt.Sprint(states) == "[stopped passed cancelled]"
	})
	if listed := decode[[]client.Summary](s.run(0, "jobs", "--json", "--limit", "2")); len(listed) != 2 ||
		listed[1].ID != id {
		t.Errorf("jobs lists %+v", listed)
	}
	s.run(0, "doctor").says("1 worker")
	if history := must(proto.Marshal(s.history(connection,
		client.Ref{ID: id})))(t); strings.Contains(string(history)+server.String(), hubToken) {
		t.Error("the history or the log holds the token")
	}
	server.signal(syscall.SIGTERM).exits(0)
}

func TestOtherClientsGetTheSameChecksAndClaims(t *testing.T) {
	s := newSandbox(t)
	hub := s.heldHub()
	server := s.serve()
	connection := s.connect()
	jobs := client.New(connection)
	fails := func(ref client.Ref, kind, naming string) {
		t.Helper()
		_, err := jobs.Wait(t.Context(), ref)
		if failure, _ := errors.AsType[*client.Failure](err); failure == nil || failure.Type != kind ||
			!strings.Contains(failure.Message, naming) {
			t.Errorf("job %s ended with %#v, want a %s error that names %q", ref.ID, err, kind, naming)
		}
	}
	request := func(to, key string, value any) map[string]any {
		return map[string]any{"source": hubModel, "output": s.path("out"), "to": to, key: value}
	}
	fails(s.submitRaw(connection, "typo", request("nf4", "max_lk", 0.1)), job.ErrorUsage, "max_lk")
	fails(s.submitRaw(connection, "wrong", request("nf4", "seq-len", 1)), job.ErrorUsage, "seq-len")

	s.submitRaw(connection, "first", request("nf4", "validate", "weights"))
	hub.holds(server)
	fails(s.submitRaw(connection, "second", request("bf16", "validate", "weights")), job.ErrorRefused, "claimed by job first")
	server.until("list the request", func() bool { return len(must(listJobs(t.Context(), jobs, 1))(t)[0].Request) > 0 })
	follower := s.start(conversion(hubModel, "out", "nf4")...).says("Following job first")

	// A terminated job cleans nothing up, so the next one has to take its claim over.
	check(t, connection.TerminateWorkflow(t.Context(), "first", "", "by hand"))
	follower.exits(exitFailed)
	s.run(0, conversion(sample, "out", "nf4")...)
}

func TestWorkerStaysWithinItsRoots(t *testing.T) {
	s := newSandbox(t)
	inside, outside := s.copyOf(sample, "allowed/source"), s.copyOf(sample, "outside")
	check(t, os.Symlink(s.path("allowed"), s.path("root")))
	check(t, os.Symlink(outside, s.path("allowed", "door")))
	linked := s.copyOf(sample, "allowed/linked")
	check(t, os.Symlink(filepath.Join(outside, "config.json"), filepath.Join(linked, "README.md")))
	before := digests(t, outside)
	s.serve("--allow", "root")
	for _, command := range [][]string{
		conversion(outside, "allowed/out", "nf4"),
		conversion("allowed/door", "allowed/out", "nf4"),
		conversion(linked, "allowed/out", "nf4"),
		conversion(inside, "elsewhere", "nf4"),
		conversion(inside, "allowed/door/out", "nf4"),
		briefly("convert", inside, "allowed/out", "--to", "nf4", "--text", "allowed/door/config.json"),
		{"validate", inside, "allowed/door"},
	} {
		s.refuses(command, "--allow")
	}
	absent(t, s.path("allowed", "out"), s.path("elsewhere"), workFolder(s.path("elsewhere")))
	if len(digests(t, outside)) != len(before) {
		t.Error("the worker wrote outside its roots")
	}
	s.run(0, conversion(inside, "root/out", "nf4")...)
}

func get(t testing.TB, url string) (status int, body string) {
	t.Helper()
	response := must(http.Get(url))(t)
	defer response.Body.Close()
	return response.StatusCode, string(must(io.ReadAll(response.Body))(t))
}

func TestJobWaitsForAWorkerThatThenDrains(t *testing.T) {
	s := newSandbox(t)
	hub := s.heldHub()
	connection := s.bareServer()
	s.run(exitFailed, "doctor").says("no worker is polling")
	follower := s.start(conversion(hubModel, "out", "nf4")...).says("no worker is polling")

	first := s.worker("--metrics", "127.0.0.1:0", "--json")
	monitor := "http://" + regexp.MustCompile(`healthz","address":"([^"]+)"`).FindStringSubmatch(first.stderr.String())[1]
	hub.holds(first)
	if status, _ := get(t, monitor+"/healthz"); status != http.StatusOK {
		t.Errorf("a working worker's health is %d", status)
	}
	if _, metrics := get(t, monitor+"/metrics"); !strings.Contains(metrics, `requant_activities_running{activity="Plan"} 1`) {
		t.Errorf("the metrics do not show the running activity:\n%s", metrics)
	}
	first.signal(syscall.SIGTERM).until("report that it drains", func() bool {
		status, _ := get(t, monitor+"/healthz")
		return status == http.StatusServiceUnavailable
	})
	hub.release()
	first.exits(0).says(`"activity":"Plan"`, `"outcome":"done"`)
	if strings.Contains(first.stderr.String(), job.ActivityCopyFiles) {
		t.Errorf("a draining worker took new work: %v", first)
	}
	s.worker()
	follower.exits(0)
	for _, event := range s.history(connection, must(listJobs(t.Context(), client.New(connection), 1))(t)[0].Ref).Events {
		if event.GetActivityTaskStartedEventAttributes().GetAttempt() > 1 {
			t.Errorf("draining cost a retry: %v", event)
		}
	}
}

// listeners returns the TCP addresses on which a process listens, from the kernel's tables.
func (p *process) listeners() (addresses []string) {
	proc := fmt.Sprintf("/proc/%d/", p.command.Process.Pid)
	sockets := map[string]bool{}
	for _, descriptor := range must(filepath.Glob(proc + "fd/*"))(p.t) {
		target, _ := os.Readlink(descriptor) // it may have been closed
		sockets[target] = true
	}
	const listening, loopback = "0A", "0100007F"
	for _, table := range must(filepath.Glob(proc + "net/tcp*"))(p.t) {
		for line := range strings.Lines(readFile(p.t, table)) {
			if fields := strings.Fields(line); fields[3] == listening && sockets["socket:["+fields[9]+"]"] {
				host, port, _ := strings.Cut(fields[1], ":")
				if host != loopback {
					p.t.Fatalf("the process listens beyond loopback, on %s", fields[1])
				}
				addresses = append(addresses, fmt.Sprint("127.0.0.1:", must(strconv.ParseUint(port, 16, 16))(p.t)))
			}
		}
	}
	return addresses
}

// admits reports whether a gRPC port answers a client's greeting with its settings.
func admits(t testing.TB, address string, config *tls.Config) bool {
	connection := must(net.Dial("tcp", address))(t)
	if config != nil {
		config.NextProtos, config.InsecureSkipVerify = []string{"h2"}, true
		connection = tls.Client(connection, config)
	}
	defer connection.Close()
	check(t, connection.SetDeadline(time.Now().Add(deadline)))
	const settingsFrame = 4
	_, _ = io.WriteString(connection, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n") // a refusal shows in the read
	header := make([]byte, 9)
	_, err := io.ReadFull(connection, header)
	return err == nil && header[3] == settingsFrame
}

func TestEveryPortAdmitsOnlyTheOwner(t *testing.T) {
	s := newSandbox(t)
	hub := s.heldHub()
	command := s.start(conversion(hubModel, "out", "nf4")...)
	hub.holds(command)
	private, served := command.listeners(), s.serve().listeners()
	if len(private) < 3 || len(served) < 3 {
		t.Fatalf("found only the ports %v and %v", private, served)
	}
	for _, address := range append(private, served...) {
		for name, config := range map[string]*tls.Config{"plain text": nil, "no key": {},
			"another key": must(local.NewIdentity())(t).ClientTLS()} {
			if admits(t, address, config) {
				t.Errorf("%s admits a client with %s", address, name)
			}
		}
	}
	keyPath := s.env["TEMPORAL_TLS_CLIENT_KEY_PATH"]
	key := must(tls.LoadX509KeyPair(s.env["TEMPORAL_TLS_CLIENT_CERT_PATH"], keyPath))(t)
	if !admits(t, s.env["TEMPORAL_ADDRESS"], &tls.Config{Certificates: []tls.Certificate{key}}) {
		t.Error("the server refuses its owner")
	}
	for _, path := range []string{keyPath, filepath.Dir(keyPath)} {
		if mode := must(os.Stat(path))(t).Mode(); mode&0o077 != 0 {
			t.Errorf("%s is open to others: %v", path, mode)
		}
	}
}

func TestWorkerThatCannotUseTheSourceKeepsFinishedShards(t *testing.T) {
	s := newSandbox(t)
	source, output := s.plainSource("source", 100, 4096), s.path("out")
	s.bareServer()
	first := s.worker("--slots", "1")
	command := conversion(source, output, "f32", oneTensorEach)
	follower := s.start(command...)
	first.until("finish some units", func() bool { return len(finishedUnits(output)) >= 2 })
	first.signal(syscall.SIGTERM).exits(0)
	finished := finishedUnits(output)

	check(t, os.Rename(source, s.path("unmounted")))
	s.worker()
	follower.exits(exitFailed).says(source)
	if kept := finishedUnits(output); !maps.Equal(kept, finished) {
		t.Fatalf("%d of %d finished units are left", len(kept), len(finished))
	}
	check(t, os.Rename(s.path("unmounted"), source))
	s.run(0, command...).says("from an earlier run")
}

func TestCancelStopsARunningForwardPass(t *testing.T) {
	s := newSandbox(t)
	s.env["REQUANT_SIMD"] = "portable" // slow enough to be caught in the act
	server := s.serve()
	id := s.submit("convert", sample, "out", "--to", "nf4", "--text", s.longText(), "--samples", "64")
	snapshot := s.await(client.New(s.connect()), id, func(s *client.Snapshot) bool {
		return s.Phase == job.PhaseForward && s.Total > 0
	})
	if snapshot.Units != string(job.UnitDone) || snapshot.Plan.To != job.ToNF4 {
		t.Errorf("the status in the forward pass is %+v", snapshot.Status)
	}
	s.run(0, "cancel", id).says("was cancelled")
	server.says(`"outcome":"interrupted"`)
	absent(t, s.path("out"), workFolder(s.path("out")))
}
