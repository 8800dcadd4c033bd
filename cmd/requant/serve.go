package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/worker"
	"github.com/requant-project/requant/worker/embedded"
	"github.com/requant-project/requant/worker/local"
)

func (a *app) serveCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "serve",
		Short: "Run a Temporal server and a worker for this user",
		Long: "Run a Temporal server and a worker for this user. While it runs, the user's other commands submit to it.\n" +
			"Jobs are kept under REQUANT_HOME, and go on when it starts again.",
		Args: cobra.NoArgs,
	}
	flags := addWorkerFlags(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		if err := flags.check(); err != nil {
			return err
		}
		return a.serve(command.Context(), flags)
	}
	return command
}

func (a *app) serve(ctx context.Context, flags *workerFlags) error {
	home, err := local.FindHome()
	if err != nil {
		return err
	}
	lock, err := home.Occupy(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	identity, err := home.Identity(ctx)
	if err != nil {
		return err
	}
	temporal, err := embedded.Start(embedded.Options{Database: home.Database(), Port: portIfFree(home.Address()), Identity: identity, LogLevel: a.serverLogLevel("fatal")})
	if err != nil {
		return err
	}
	defer temporal.Stop() //nolint:errcheck // every commit is already in the database
	logger := a.logger(slog.LevelInfo)
	connection, err := worker.Connect(ctx, temporal.ClientOptions(), logger)
	if err != nil {
		return err
	}
	defer connection.Close()
	if err := home.Announce(ctx, temporal.Address); err != nil {
		return err
	}
	return flags.work(ctx, connection, logger, func() error { return a.printConnection(home) })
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

func (a *app) printConnection(home local.Home) error {
	environment := map[string]string{}
	for _, variable := range home.Environment() {
		environment[variable[0]] = variable[1]
	}
	return a.print(map[string]any{"environment": environment}, func() {
		fmt.Println("Ready. This user's requant commands and workers find the server by themselves.\nThe temporal command and SDK clients need:")
		for _, variable := range home.Environment() {
			fmt.Printf("  export %s='%s'\n", variable[0], strings.ReplaceAll(variable[1], "'", `'\''`))
		}
	})
}
