// Command requant converts and quantizes LLM checkpoints, and publishes only what it has
// read back and compared with the source.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/client"
	_ "github.com/requant-project/requant/cmd/requant/internal/lategc" // makes short commands start sooner
	"github.com/requant-project/requant/cmd/requant/internal/supervisor"
	"github.com/requant-project/requant/internal/build"
	"github.com/requant-project/requant/job"
)

// The exit statuses.
const (
	exitFailed = 1
	exitUsage  = 2
	exitGate   = 3
)

// app holds the flags that every command has.
type app struct {
	json    bool
	verbose bool
	// started is set once the command line has parsed. Any error before that is a usage error.
	started bool
	printed bool
}

func main() { os.Exit(run()) }

func run() int {
	ctx, stop := signal.NotifyContext(context.Background(), supervisor.StopSignals...)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal kills at once
	a := &app{}
	command, err := a.rootCommand().ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if ctx.Err() != nil && !errors.As(err, new(stillRunning)) {
		err = interruption(command)
	}
	status := a.exitStatus(err)
	message := printable(err.Error())
	if usage, found := errors.AsType[*job.UsageError](err); found && command.Flag(usage.Flag) != nil {
		message = "--" + message
	}
	fmt.Fprintln(os.Stderr, "requant:", message)
	if status == exitUsage {
		fmt.Fprintf(os.Stderr, "Run `%s --help` for the usage.\n", command.CommandPath())
	}
	if a.json && !a.printed {
		_ = a.printJSON(map[string]any{"passed": false, "error": message}) // the exit status reports the failure anyway
	}
	return status
}

// interruption replaces whatever error a signal caused, which would only say "context canceled".
func interruption(command *cobra.Command) error {
	if command.Name() == "convert" {
		return errors.New("interrupted; finished shards are kept, and the same command resumes")
	}
	return errors.New("interrupted")
}

func (a *app) exitStatus(err error) int {
	failure, _ := errors.AsType[*client.Failure](err)
	switch {
	case !a.started, errors.As(err, new(*job.UsageError)), failure != nil && failure.Type == job.ErrorUsage:
		return exitUsage
	case failure != nil && failure.Type == job.ErrorGate:
		return exitGate
	}
	return exitFailed
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "requant",
		Short: "Convert and quantize LLM checkpoints, and check the result before publishing it",
		Example: "  requant convert HuggingFaceTB/SmolLM2-135M-Instruct out --to nf4\n" +
			"  requant convert ./model-fp8 ./model-bf16 --to bf16",
		Version:          build.Version(),
		SilenceUsage:     true,
		SilenceErrors:    true,
		PersistentPreRun: func(*cobra.Command, []string) { a.started = true },
	}
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print one JSON document on stdout")
	root.PersistentFlags().BoolVarP(&a.verbose, "verbose", "v", false, "log what Temporal and the worker are doing")
	cobra.EnableCommandSorting = false
	root.AddCommand(a.convertCommand(), a.planCommand(), a.validateCommand(), a.inspectCommand(),
		a.serveCommand(), a.workerCommand(), a.jobsCommand(), a.statusCommand(), a.cancelCommand(), a.deleteCommand(),
		a.replayCommand(), a.doctorCommand(), a.versionCommand())
	root.SetGlobalNormalizationFunc(dashesForUnderscores)
	root.SetFlagErrorFunc(explainFlag)
	for _, command := range root.Commands() {
		command.Flags().SortFlags = false
	}
	return root
}

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the version", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return a.print(map[string]string{"version": build.Version()}, func() {
				fmt.Println("requant", build.Version())
			})
		},
	}
}
