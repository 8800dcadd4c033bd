package embedded

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
)

const turnedAway = 5

// slowFrontend becomes healthy once it has turned away some requests.
type slowFrontend struct {
	workflowservice.UnimplementedWorkflowServiceServer
	requests atomic.Int32
}

func (f *slowFrontend) GetSystemInfo(context.Context,
	*workflowservice.GetSystemInfoRequest) (*workflowservice.GetSystemInfoResponse, error) {
	if f.requests.Add(1) <= turnedAway {
		return nil, status.Error(codes.Unavailable, "Frontend is not healthy yet")
	}
	return &workflowservice.GetSystemInfoResponse{}, nil
}

func TestStartWaitsForAHealthyFrontend(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", address(0))
	if err != nil {
		t.Fatal(err)
	}
	server, frontend := grpc.NewServer(), &slowFrontend{}
	workflowservice.RegisterWorkflowServiceServer(server, frontend)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	err = awaitFrontend(listener.Addr().String(), insecure.NewCredentials())
	if got := frontend.requests.Load(); err != nil || got != turnedAway+1 {
		t.Errorf("returned after %d requests: %v", got, err)
	}
}
