package main

import (
	"context"
	"errors"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/worker"
	"github.com/requant-project/requant/worker/embedded"
	"github.com/requant-project/requant/worker/local"
)

// server is a Temporal server that a command talks to.
type server struct {
	*worker.Connection
	jobs *client.Client
	// private is set for a server that ends with the command.
	private bool
	// gpuHint names the GPUs that a private server's worker cannot use.
	gpuHint string
	close   func()
}

func jobsOn(connection *worker.Connection) *client.Client {
	jobs := client.New(connection)
	jobs.Namespace = connection.Namespace
	return jobs
}

var errNoServer = errors.New(
	"this needs a server: start `requant serve`, or set TEMPORAL_ADDRESS to a Temporal cluster")

// sharedServer connects to the configured cluster, or to the user's `requant serve`.
func (a *app) sharedServer(ctx context.Context) (*server, error) {
	options, found, err := worker.FindServer()
	if err != nil {
		return nil, err
	}
	if !found {
		return nil, errNoServer
	}
	connection, err := worker.Connect(ctx, options, a.logger(silent))
	if err != nil {
		return nil, err
	}
	return &server{Connection: connection, jobs: jobsOn(connection), close: connection.Close}, nil
}

// privateServer starts a server and a worker for one job. The server keeps nothing: what
// a later run needs is in the work folder, where it survives an upgrade or a new container.
func (a *app) privateServer(ctx context.Context, device string) (*server, error) {
	identity, err := local.NewIdentity()
	if err != nil {
		return nil, err
	}
	temporal, err := embedded.Start(embedded.Options{Identity: identity, LogLevel: a.serverLogLevel()})
	if err != nil {
		return nil, err
	}
	logger := a.logger(silent)
	connection, err := worker.Connect(ctx, temporal.ClientOptions(), logger)
	if err != nil {
		return nil, err
	}
	// The process exits next, which stops server and worker sooner than asking them to.
	running, err := worker.Start(connection, worker.Options{Device: device, Private: true, Logger: logger})
	if err != nil {
		return nil, err
	}
	return &server{
		Connection: connection, jobs: jobsOn(connection), private: true, gpuHint: running.Hint, close: func() {},
	}, nil
}

func (a *app) serverLogLevel() string {
	if a.verbose {
		return "warn"
	}
	return "fatal"
}
