package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// runJob submits a job to the user's server, or to one that lives for this command, and follows it.
func (a *app) runJob(ctx context.Context, request job.Request, detach bool) error {
	server, err := a.sharedServer(ctx)
	if errors.Is(err, errNoServer) && !detach {
		server, err = a.privateServer(ctx, request.WorkerDevice())
	}
	if err != nil {
		return err
	}
	defer server.close()
	ref, attached, err := server.jobs.Submit(ctx, request)
	switch {
	case err != nil:
		return err
	case detach:
		return a.print(ref, func() { fmt.Println(ref.ID) })
	case attached:
		fmt.Fprintf(os.Stderr, "Following job %s, which is already running.\n", ref.ID)
	case !server.private:
		fmt.Fprintf(os.Stderr, "Submitted job %s to %s.\n", ref.ID, server.Address)
	}
	if server.private {
		display := newDisplay(os.Stderr)
		display.private = true
		display.printOnce(server.gpuHint)
		return a.conclude(follow(ctx, server.jobs, ref, display))
	}
	return a.followShared(ctx, server.jobs, ref)
}

// followShared follows a job that outlives this command.
func (a *app) followShared(ctx context.Context, jobs *client.Client, ref client.Ref) error {
	result, err := follow(ctx, jobs, ref, newDisplay(os.Stderr))
	if ctx.Err() != nil && result == nil {
		return stillRunning{ref.ID}
	}
	return a.conclude(result, err)
}

type stillRunning struct{ id string }

func (s stillRunning) Error() string {
	const message = "job %s is still running: `requant status %[1]s --wait` follows it again, " +
		"and `requant cancel %[1]s` stops it"
	return fmt.Sprintf(message, s.id)
}

// conclude prints the result of a job that has one, and returns the error to exit with.
func (a *app) conclude(result *job.Result, err error) error {
	if result == nil {
		return err
	}
	if err := a.printResult(result); err != nil || result.Passed {
		return err
	}
	message := "validation failed: " + result.Failures[0]
	if result.ReportPath != "" {
		message += "; nothing was published, and the work is kept in " + storage.Dir(result.ReportPath)
	}
	return &client.Failure{Type: job.ErrorGate, Message: message}
}

// follow shows a job's progress until it ends.
func follow(ctx context.Context, jobs *client.Client, ref client.Ref, display *display) (*job.Result, error) {
	watchCtx, stopWatching := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		defer stopWatching()
		watch(watchCtx, jobs, ref, display)
	})
	result, err := jobs.Wait(watchCtx, ref)
	if err != nil && watchCtx.Err() != nil {
		// A server can miss telling a waiting client of the end, which the watcher then sees first.
		result, err = jobs.Wait(ctx, ref)
	}
	stopWatching()
	watching.Wait()
	if result != nil {
		display.showPlan(result.Plan, result.Device)
	}
	display.close(result != nil)
	return result, err
}

const (
	// firstPollDelay is long enough for the smallest jobs to end without a status query, which would slow them.
	firstPollDelay = 200 * time.Millisecond
	// pollTimeout is how long the server may take to answer a status query.
	pollTimeout = 8 * time.Second
)

// watch polls a job's status until the job or ctx ends.
func watch(ctx context.Context, jobs *client.Client, ref client.Ref, display *display) {
	for pause := firstPollDelay; ; pause = min(2*pause, display.interval()) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		pollCtx, cancel := context.WithTimeout(ctx, pollTimeout)
		snapshot, err := jobs.Status(pollCtx, ref)
		cancel()
		switch {
		case err == nil && snapshot.State != client.StateRunning, ctx.Err() != nil:
			return
		case err == nil:
			display.show(snapshot)
		default:
			display.showWait("the server is not answering. The job goes on when it does")
		}
	}
}
