package worker

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/envconfig"
	"go.temporal.io/sdk/log"
	"google.golang.org/grpc"

	"github.com/requant-project/requant/worker/local"
)

// Connection is a client of a Temporal server.
type Connection struct {
	client.Client
	Address, Namespace string
}

// Configured returns the cluster that the environment or Temporal's config file names, if either does.
func Configured() (options client.Options, found bool, err error) {
	profile, err := envconfig.LoadClientConfigProfile(envconfig.LoadClientConfigProfileOptions{})
	if err != nil || profile.Address == "" {
		return options, false, err
	}
	options, err = profile.ToClientOptions(envconfig.ToClientOptionsRequest{})
	return options, err == nil, err
}

// FindServer returns the configured cluster, or else the user's running `requant serve`.
func FindServer() (options client.Options, found bool, err error) {
	if options, found, err = Configured(); found || err != nil {
		return options, found, err
	}
	home, err := local.FindHome()
	if err != nil {
		return options, false, nil // a user with no home has no server
	}
	return home.Running()
}

// Connect dials a server.
func Connect(ctx context.Context, options client.Options, logger *slog.Logger) (*Connection, error) {
	options.Logger = log.NewStructuredLogger(logger)
	options.Namespace = cmp.Or(options.Namespace, client.DefaultNamespace)
	connection := &options.ConnectionOptions
	connection.DialOptions = append(connection.DialOptions, grpc.WithChainUnaryInterceptor(resendDuringOutages))
	connected, err := client.DialContext(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("cannot reach Temporal at %s: %w", options.HostPort, err)
	}
	return &Connection{Client: connected, Address: options.HostPort, Namespace: options.Namespace}, nil
}
