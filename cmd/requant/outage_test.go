package main

import (
	"context"
	"net"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.temporal.io/api/proxy"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/worker"
)

// gateway stands between a worker and the server, as a hosted Temporal's does. It offers no gRPC health check.
type gateway struct {
	t        testing.TB
	upstream *worker.Connection
	address  string
	server   *grpc.Server
	// throttled rejects heartbeats. The counters are of those rejected and those passed on.
	throttled          atomic.Bool
	rejected, accepted atomic.Int32
}

func (g *gateway) open() {
	listener := must(net.Listen("tcp", g.address))(g.t)
	g.address, g.server = listener.Addr().String(), grpc.NewServer(grpc.UnaryInterceptor(g.intercept))
	options := proxy.WorkflowServiceProxyOptions{Client: g.upstream.WorkflowService(), DisableHeaderForwarding: true}
	workflowservice.RegisterWorkflowServiceServer(g.server, must(proxy.NewWorkflowServiceProxyServer(options))(g.t))
	go g.server.Serve(listener) //nolint:errcheck // it returns when the server stops
	g.t.Cleanup(g.server.Stop)
}

func (g *gateway) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo,
	handle grpc.UnaryHandler) (any, error) {
	if info.FullMethod == workflowservice.WorkflowService_RecordActivityTaskHeartbeat_FullMethodName {
		if g.throttled.Load() {
			g.rejected.Add(1)
			return nil, status.Error(codes.ResourceExhausted, "namespace rate limit exceeded")
		}
		g.accepted.Add(1)
	}
	reply, err := handle(ctx, request)
	return reply, serviceerror.ToStatus(err).Err()
}

// workerBehindGateway starts a server, and a worker that reaches it only through a gateway. It returns the
// worker's health page too.
func (s *sandbox) workerBehindGateway() (g *gateway, working *process, health string) {
	g = &gateway{t: s.t, upstream: s.bareServer(), address: "127.0.0.1:0"}
	g.open()
	remote := &sandbox{t: s.t, dir: s.dir, env: map[string]string{"TEMPORAL_ADDRESS": g.address}}
	for name, value := range s.env {
		if !strings.HasPrefix(name, "TEMPORAL_") {
			remote.env[name] = value
		}
	}
	working = remote.start("worker", "--allow", s.dir, "--json", "--metrics", "127.0.0.1:0").says("Worker started")
	monitor := regexp.MustCompile(`healthz","address":"([^"]+)"`).FindStringSubmatch(working.stderr.String())[1]
	return g, working, "http://" + monitor + "/healthz"
}

func TestStepSurvivesTroubleWithTheServer(t *testing.T) {
	t.Parallel()
	healthIs := func(working *process, health string, want int) {
		working.until("report its health", func() bool {
			got, _ := get(working.t, health)
			return got == want
		})
	}
	for name, disturb := range map[string]func(g *gateway, working *process, health string){
		"throttling": func(g *gateway, working *process, _ string) {
			g.throttled.Store(true)
			// More than the resends of one heartbeat, so that one is lost for good.
			working.until("be throttled", func() bool { return g.rejected.Load() > 6 })
			g.throttled.Store(false)
		},
		"outage": func(g *gateway, working *process, health string) {
			g.server.Stop()
			healthIs(working, health, http.StatusServiceUnavailable)
			time.Sleep(9 * time.Second) // as long as a heartbeat and all its resends
			g.open()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			hub := s.heldHub()
			g, working, health := s.workerBehindGateway()
			healthIs(working, health, http.StatusOK)
			id := s.submit(conversion(hubModel, "out", "nf4")...)
			hub.holds(working)
			disturb(g, working, health)
			before := g.accepted.Load()
			working.until("send a heartbeat again", func() bool { return g.accepted.Load() > before })
			hub.release()
			s.run(0, "status", id, "--wait")
			for _, event := range s.history(g.upstream, client.Ref{ID: id}).Events {
				if event.GetActivityTaskStartedEventAttributes().GetAttempt() > 1 {
					t.Errorf("a step was tried again: %v", event)
				}
			}
		})
	}
}

func TestRareHeartbeatsStillCarryACancellation(t *testing.T) {
	s := newSandbox(t)
	hub := s.heldHub()
	g, working, _ := s.workerBehindGateway()
	start := time.Now()
	id := s.submit(conversion(hubModel, "out", "nf4")...)
	hub.holds(working)
	working.until("send a heartbeat", func() bool { return g.accepted.Load() > 0 })
	s.start("cancel", id)
	s.run(exitFailed, "status", id, "--wait").says("was cancelled")
	// A slow machine only lowers the rate. The SDK may send the last heartbeat twice.
	if count, most := g.accepted.Load(), int32(time.Since(start)/(5*time.Second))+1; count > most {
		t.Errorf("%d heartbeats, want at most %d", count, most)
	}
	absent(t, workFolder(s.path("out")))
}
