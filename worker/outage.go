package worker

import (
	"context"
	"slices"
	"time"

	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/requant-project/requant/workflows"
)

const (
	// heartbeatResendLimit is how long one heartbeat is resent before a fresher one takes its place.
	heartbeatResendLimit = 3 * time.Second
	resendPause          = 250 * time.Millisecond
)

// resendDuringOutages is a gRPC interceptor that keeps an activity's work from being lost while the server is
// throttled or unreachable. The SDK alone cancels an activity whose heartbeat fails for a second, and drops
// a result that it cannot deliver in ten.
func resendDuringOutages(
	ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	send := func(ctx context.Context) error { return invoke(ctx, method, request, reply, conn, options...) }
	switch method {
	case workflowservice.WorkflowService_RecordActivityTaskHeartbeat_FullMethodName:
		// A lost heartbeat is no reason to stop. If the server has given the activity
		// to another worker, it says so in answer to the next one that gets through.
		if err := resend(ctx, heartbeatResendLimit, send); !isTransient(err) {
			return err
		}
		return nil
	case workflowservice.WorkflowService_RespondActivityTaskCompleted_FullMethodName:
		return resend(ctx, workflows.HeartbeatTimeout, send)
	}
	return send(ctx)
}

// resend repeats a call while it fails for a transient reason. limit replaces the deadline of ctx.
func resend(ctx context.Context, limit time.Duration, send func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()
	for pause := resendPause; ; pause = min(2*pause, 4*resendPause) {
		err := send(ctx)
		if !isTransient(err) {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(pause):
		}
	}
}

var transientCodes = []codes.Code{
	codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded, codes.Canceled,
	codes.Aborted, codes.Internal, codes.Unknown,
}

func isTransient(err error) bool { return slices.Contains(transientCodes, status.Code(err)) }
