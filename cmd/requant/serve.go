package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/worker"
	"github.com/requant-project/requant/worker/embedded"
	"github.com/requant-project/requant/worker/local"
)

func (a *app) serveCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "serve",
		Short: "Run the web UI, with a Temporal server and a worker for this user",
		Long: "Run the web UI, a Temporal server and a worker. This user's other commands then submit to it.\n" +
			"Jobs are kept under REQUANT_HOME, and go on when it starts again.\n\n" +
			"With TEMPORAL_ADDRESS set it is only the UI for that cluster, and reads files only under --allow.\n" +
			"The UI's token is new at each start, unless REQUANT_TOKEN sets it.",
		Args: cobra.NoArgs,
	}
	flags, web := addWorkerFlags(command), &webUI{}
	listen := command.Flags().String("listen", "",
		"serve the UI at this `HOST:PORT` (default "+defaultListen+", or any free port if that is taken)")
	command.Flags().StringArrayVar(&web.Hosts, "allow-host", nil,
		"a host `name` by which the UI may be reached, as behind a proxy (repeatable)")
	command.RunE = func(command *cobra.Command, _ []string) error {
		if err := flags.check(); err != nil {
			return err
		}
		if err := web.listen(*listen); err != nil {
			return err
		}
		defer web.listener.Close()
		web.Opener = opener
		web.Opener.Roots = flags.Roots
		cluster, found, err := worker.Configured()
		switch {
		case err != nil:
			return err
		case !found || isOwnStoppedServer(cluster.HostPort):
			return a.serve(command.Context(), flags, web)
		}
		for _, flag := range []string{"device", "slots", "drain", "heartbeat-timeout", "metrics"} {
			if command.Flags().Changed(flag) {
				const problem = "is for a worker, and serve runs none for the cluster at %s: " +
					"give it to `requant worker`"
				return &job.UsageError{Flag: flag, Problem: fmt.Sprintf(problem, cluster.HostPort)}
			}
		}
		connection, err := worker.Connect(command.Context(), cluster, a.logger(slog.LevelWarn))
		if err != nil {
			return err
		}
		defer connection.Close()
		return a.serveCluster(command.Context(), connection, web)
	}
	return command
}

// isOwnStoppedServer recognizes a shell that still has the variables which an earlier serve printed.
func isOwnStoppedServer(address string) bool {
	home, err := local.FindHome()
	if err != nil || home.Address() != address {
		return false
	}
	_, running, _ := home.Running()
	return !running
}

func (a *app) serveCluster(ctx context.Context, connection *worker.Connection, web *webUI) error {
	web.Cluster = true
	web.start(connection)
	err := a.print(map[string]any{"url": web.address}, func() {
		fmt.Printf("Ready. Open the UI for the cluster at %s:\n\n  %s\n\n", connection.Address, web.address)
	})
	if err == nil {
		<-ctx.Done()
	}
	return err
}

func (a *app) serve(ctx context.Context, flags *workerFlags, web *webUI) error {
	home, err := local.FindHome()
	if err != nil {
		return err
	}
	lock, err := home.Lock(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	identity, err := home.Identity(ctx)
	if err != nil {
		return err
	}
	temporal, err := embedded.Start(embedded.Options{
		Database: home.Database(), Port: portIfFree(home.Address()), Identity: identity, LogLevel: a.serverLogLevel(),
	})
	if err != nil {
		return err
	}
	defer temporal.Stop() //nolint:errcheck // every commit is already in the database
	connection, err := worker.Connect(ctx, temporal.ClientOptions(), a.logger(slog.LevelWarn))
	if err != nil {
		return err
	}
	defer connection.Close()
	if err := home.Announce(ctx, temporal.Address); err != nil {
		return err
	}
	web.Device = func(choice string) (job.Device, error) {
		if choice == job.DefaultDevice {
			choice = flags.Device
		}
		return worker.DescribeDevice(choice)
	}
	web.start(connection)
	ready := func() error { return a.printConnection(home, web.address) }
	return flags.work(ctx, connection, a.logger(slog.LevelInfo), ready)
}

// portIfFree keeps the server's last port, so that its clients and workers find it again.
func portIfFree(address string) int {
	_, port, _ := net.SplitHostPort(address)
	number, _ := strconv.Atoi(port)
	listener, err := net.Listen("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(number)))
	if err != nil {
		return 0
	}
	listener.Close()
	return number
}

func (a *app) printConnection(home local.Home, address string) error {
	environment := map[string]string{}
	for _, variable := range home.Environment() {
		environment[variable[0]] = variable[1]
	}
	return a.print(map[string]any{"url": address, "environment": environment}, func() {
		fmt.Printf("Ready. Open the UI:\n\n  %s\n\n", address)
		fmt.Println("This user's requant commands and workers find the server by themselves.")
		fmt.Println("The temporal command and SDK clients need:")
		for _, variable := range home.Environment() {
			fmt.Printf("  export %s='%s'\n", variable[0], strings.ReplaceAll(variable[1], "'", `'\''`))
		}
	})
}
