package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/worker"
	"github.com/requant-project/requant/worker/local"
	"github.com/requant-project/requant/workflows"
)

// workerFlags are shared by worker and serve.
type workerFlags struct {
	worker.Options
	allow   []string
	monitor string
}

func addWorkerFlags(command *cobra.Command) *workerFlags {
	f, flags := &workerFlags{}, command.Flags()
	flags.StringVar(&f.Device, "device", job.DefaultDevice, "which GPUs to use: auto, cpu (none), cuda or cuda:N")
	complete(command, "device", job.DefaultDevice, "cpu", "cuda")
	flags.StringArrayVar(&f.allow, "allow", nil,
		"a `folder` or s3:// prefix under which jobs may read and write (repeatable)")
	flags.IntVar(&f.Slots, "slots", 0, "how many CPU activities run at once (default: by cores and memory)")
	flags.DurationVar(&f.Drain, "drain", 30*time.Second, "how long running activities may go on after SIGTERM")
	flags.DurationVar(&f.HeartbeatTimeout, "heartbeat-timeout", 0,
		fmt.Sprintf("how long a step may be silent before another worker gets it (default %v, or %v on requant serve)",
			workflows.HeartbeatTimeout, job.LocalHeartbeatTimeout))
	flags.StringVar(&f.monitor, "metrics", "", "serve /metrics and /healthz at this `HOST:PORT`")
	return f
}

// check refuses wrong flags, and resolves --allow into Roots.
func (f *workerFlags) check() (err error) {
	if f.Slots < 0 {
		return &job.UsageError{Flag: "slots", Problem: "must be more than zero"}
	}
	if f.HeartbeatTimeout != 0 && f.HeartbeatTimeout < job.LocalHeartbeatTimeout {
		return &job.UsageError{
			Flag: "heartbeat-timeout", Problem: "must be at least " + job.LocalHeartbeatTimeout.String(),
		}
	}
	if err := (&job.Checks{Device: f.Device}).Normalize(); err != nil || len(f.allow) == 0 {
		return err
	}
	f.Roots, err = storage.NewRoots(f.allow...)
	return err
}

// work runs a worker until ctx ends, then drains it. It calls ready once the worker polls.
func (f *workerFlags) work(
	ctx context.Context, connection *worker.Connection, logger *slog.Logger, ready func() error,
) error {
	f.Logger = logger
	if home, err := local.FindHome(); err == nil && home.Address() == connection.Address {
		f.HeartbeatTimeout = cmp.Or(f.HeartbeatTimeout, job.LocalHeartbeatTimeout)
	}
	running, err := worker.Start(connection, f.Options)
	if err != nil {
		return err
	}
	defer running.Stop()
	if f.monitor != "" {
		listener, err := net.Listen("tcp", f.monitor)
		if err != nil {
			return fmt.Errorf("serving metrics: %w", err)
		}
		serveHTTP(listener, running.Monitor())
		logger.Info("Serving /metrics and /healthz", "address", listener.Addr().String())
	}
	if running.Hint != "" {
		logger.Warn(running.Hint)
	}
	logger.Info("Worker started", "server", connection.Address, "namespace", connection.Namespace,
		"devices", running.Devices, "slots", running.Slots)
	if err := ready(); err != nil {
		return err
	}
	select {
	case err := <-running.Failed:
		return fmt.Errorf("the worker has stopped polling: %w", err)
	case <-ctx.Done():
		logger.Info("Draining; a second signal stops at once", "limit", f.Drain.String())
		return nil
	}
}

// serveHTTP serves in the background until the listener closes.
func serveHTTP(listener net.Listener, handler http.Handler) {
	server := &http.Server{
		Handler: handler, ReadHeaderTimeout: 10 * time.Second, ReadTimeout: 30 * time.Second,
		IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
	}
	go server.Serve(listener) //nolint:errcheck // it returns only when the listener closes
}

func (a *app) workerCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "worker --allow FOLDER",
		Short: "Join a Temporal cluster and run its jobs",
		Long: "Join the cluster that TEMPORAL_ADDRESS names, or this user's `requant serve`, and run its jobs.\n" +
			"Anyone who can submit a job can read and write wherever --allow lets the worker.",
		Args: cobra.NoArgs,
	}
	flags := addWorkerFlags(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		if len(flags.allow) == 0 {
			const problem = "is required: name a folder or s3:// prefix under which jobs may read and write"
			return &job.UsageError{Flag: "allow", Problem: problem}
		}
		if err := flags.check(); err != nil {
			return err
		}
		options, found, err := worker.FindServer()
		if !found {
			return cmp.Or(err, errNoServer)
		}
		connection, err := worker.Connect(command.Context(), options, a.logger(slog.LevelWarn))
		if err != nil {
			return err
		}
		defer connection.Close()
		return flags.work(command.Context(), connection, a.logger(slog.LevelInfo), func() error { return nil })
	}
	return command
}
