package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
)

type serverAction func(ctx context.Context, jobs *client.Client, args []string) error

// withServer adapts a command that needs `requant serve` or a cluster.
func (a *app) withServer(run serverAction) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		server, err := a.sharedServer(command.Context())
		if err != nil {
			return err
		}
		defer server.close()
		return run(command.Context(), server.jobs, args)
	}
}

func (a *app) jobsCommand() *cobra.Command {
	command := &cobra.Command{Use: "jobs", Short: "List jobs, running ones first", Args: cobra.NoArgs}
	limit := command.Flags().Int("limit", 50, "the most jobs to list")
	command.RunE = a.withServer(func(ctx context.Context, jobs *client.Client, _ []string) error {
		all, err := listJobs(ctx, jobs, *limit)
		if err != nil {
			return err
		}
		return a.print(all, func() { printJobs(all) })
	})
	return command
}

func listJobs(ctx context.Context, jobs *client.Client, limit int) ([]client.Summary, error) {
	if limit < 1 {
		return nil, &job.UsageError{Flag: "limit", Problem: "must be more than zero"}
	}
	const largestPage = 500
	all := []client.Summary{}
	for next := []byte(nil); ; {
		page, err := jobs.Search(ctx, client.Filter{}, min(limit, largestPage), next)
		all, next = append(all, page.Jobs...), page.Next
		if err != nil || len(next) == 0 || len(all) >= limit {
			return all[:min(len(all), limit)], err
		}
	}
}

func printJobs(all []client.Summary) {
	t := newTable()
	defer t.Flush()
	if len(all) == 0 {
		t.row("There are no jobs yet. `requant convert SOURCE OUTPUT --to nf4 --detach` starts one.")
		return
	}
	t.row("ID\tSTATE\tSTARTED\tTO\tKL\tSOURCE")
	for _, summary := range all {
		source, _, to := summary.Subject()
		kl := "-"
		if summary.Verdict != nil && summary.Verdict.KLMean != nil {
			kl = fmt.Sprintf("%.3g", *summary.Verdict.KLMean)
		}
		started := humanize.Time(summary.Started)
		t.row("%s\t%s\t%s\t%s\t%s\t%s", summary.ID, summary.State, started, cmp.Or(to, "-"), kl, source)
	}
}

func (a *app) statusCommand() *cobra.Command {
	command := &cobra.Command{Use: "status ID", Short: "Show a job's progress or result", Args: arguments("ID")}
	wait := command.Flags().Bool("wait", false, "follow the job to its end, and exit as convert would")
	command.RunE = a.withServer(func(ctx context.Context, jobs *client.Client, args []string) error {
		snapshot, err := jobs.Status(ctx, client.Ref{ID: args[0]})
		switch {
		case err != nil:
			return err
		case *wait:
			return a.followShared(ctx, jobs, snapshot.Ref)
		case !a.json && snapshot.Result != nil:
			return a.printResult(snapshot.Result)
		}
		return a.print(snapshot, func() { printStatus(snapshot) })
	})
	return command
}

func printStatus(s *client.Snapshot) {
	t := newTable()
	defer t.Flush()
	source, target, _ := s.Subject()
	t.row("Job\t%s: %s, started %s", s.ID, s.State, humanize.Time(s.Started))
	t.row("Source\t%s\nTarget\t%s", source, target)
	if s.Plan != nil {
		t.row("Plan\t%s", describePlan(*s.Plan, *s.Device))
	}
	if s.Total > 0 {
		t.row("Phase\t%s, %.0f%%", s.Phase, 100*float64(s.Done)/float64(s.Total))
	} else if s.State == client.StateRunning && s.Phase != "" {
		t.row("Phase\t%s", s.Phase)
	}
	if s.Units != "" {
		running := strings.Count(s.Units, string(job.UnitRunning))
		waiting := strings.Count(s.Units, string(job.UnitWaiting))
		t.row("Shards\t%d of %d done, %d running", len(s.Units)-running-waiting, len(s.Units), running)
	}
	if s.Chosen != "" {
		t.row("Chosen\t%s", s.Chosen)
	}
	if s.Waiting != "" {
		t.row("Waiting\t%s", s.Waiting)
	}
	for _, retry := range s.Retries {
		t.row("Retry\t%s, attempt %d: %s", retry.Step, retry.Attempt, retry.Cause)
	}
	if s.Failure != nil {
		t.row("Cause\t%s", s.Failure.Message)
	}
}

// cancelTimeout is how long cancel waits to see the job end.
const cancelTimeout = 15 * time.Second

func (a *app) cancelCommand() *cobra.Command {
	return &cobra.Command{
		Use: "cancel ID", Short: "Stop a job and delete its work", Args: arguments("ID"),
		RunE: a.withServer(func(ctx context.Context, jobs *client.Client, args []string) error {
			ref := client.Ref{ID: args[0]}
			if err := jobs.Cancel(ctx, ref.ID); err != nil {
				return err
			}
			waitCtx, stop := context.WithTimeout(ctx, cancelTimeout)
			defer stop()
			_, err := jobs.Wait(waitCtx, ref)
			outcome := "ended before it could be cancelled"
			if failure, ended := errors.AsType[*client.Failure](err); ended && failure.Type == client.FailureCancelled {
				outcome = "was cancelled"
			} else if !ended && err != nil {
				outcome = "will stop and clean up as soon as a worker answers"
			}
			return a.print(map[string]string{"id": ref.ID, "outcome": outcome}, func() {
				fmt.Printf("Job %s %s.\n", printable(ref.ID), outcome)
			})
		}),
	}
}

func (a *app) deleteCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "delete ID", Short: "Remove ended jobs from the list", Args: arguments("ID"),
		Long: "Remove the ended jobs with an id from the list. Their outputs and work folders stay.",
	}
	run := command.Flags().String("run", "", "delete only the job with this `run`, as jobs --json shows it")
	command.RunE = a.withServer(func(ctx context.Context, jobs *client.Client, args []string) error {
		count, err := jobs.Delete(ctx, client.Ref{ID: args[0], Run: *run})
		if err != nil {
			return err
		}
		return a.print(map[string]any{"id": args[0], "deleted": count}, func() {
			fmt.Printf("Deleted %s with the id %s. No file was touched.\n", plural(count, "job"), printable(args[0]))
		})
	})
	return command
}
