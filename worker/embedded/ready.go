package embedded

import (
	"context"
	"time"

	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
)

const (
	startTimeout = 2 * time.Minute
	startPause   = 2 * time.Millisecond
)

// awaitFrontend returns once a server answers. Temporal starts to listen before it marks its frontend healthy,
// and rejects the requests that come in between.
func awaitFrontend(address string, transport credentials.TransportCredentials) error {
	connection, err := grpc.NewClient(address, grpc.WithTransportCredentials(transport), grpc.WithNoProxy())
	if err != nil {
		return err
	}
	defer connection.Close()
	ctx, cancel := context.WithTimeout(context.Background(), startTimeout)
	defer cancel()
	frontend := workflowservice.NewWorkflowServiceClient(connection)
	for {
		_, err := frontend.GetSystemInfo(ctx, &workflowservice.GetSystemInfoRequest{})
		if status.Code(err) != codes.Unavailable {
			return err
		}
		time.Sleep(startPause)
	}
}
