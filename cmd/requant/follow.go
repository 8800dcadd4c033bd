package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
)

type submitter func(context.Context, *client.Client) (ref client.Ref, attached bool, err error)

// runJob submits a job to the user's server, or to one that lives for this command, and follows it.
func (a *app) runJob(ctx context.Context, device string, detach bool, submit submitter) error {
	server, err := a.sharedServer(ctx)
	if errors.Is(err, errNoServer) && !detach {
		server, err = a.privateServer(ctx, device)
	}
	if err != nil {
		return err
	}
	defer server.close()
	ref, attached, err := submit(ctx, server.jobs)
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
		return a.conclude(follow(ctx, server.jobs, ref))
	}
	return a.followShared(ctx, server.jobs, ref)
}

// followShared follows a job that outlives this command.
func (a *app) followShared(ctx context.Context, jobs *client.Client, ref client.Ref) error {
	result, err := follow(ctx, jobs, ref)
	if ctx.Err() != nil && result == nil {
		return stillRunning{ref.ID}
	}
	return a.conclude(result, err)
}

type stillRunning struct{ id string }

func (s stillRunning) Error() string {
	return fmt.Sprintf("job %s goes on: `requant status %[1]s --wait` follows it again, and `requant cancel %[1]s` stops it", s.id)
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
		message += "; nothing was published"
	}
	return &client.Failure{Type: job.ErrorGate, Message: message}
}

// lookTimeout is how long the server may take to say how a job stands.
const lookTimeout = 8 * time.Second

// follow shows a job's progress until it ends.
func follow(ctx context.Context, jobs *client.Client, ref client.Ref) (*job.Result, error) {
	watchCtx, stopWatching := context.WithCancel(ctx)
	display, watched := newDisplay(os.Stderr), make(chan struct{})
	go func() {
		defer close(watched)
		for pause := 100 * time.Millisecond; watchCtx.Err() == nil; pause = min(2*pause, 400*time.Millisecond) {
			select {
			case <-watchCtx.Done():
			case <-time.After(pause):
				lookCtx, cancel := context.WithTimeout(watchCtx, lookTimeout)
				switch snapshot, err := jobs.Status(lookCtx, ref); {
				case err == nil && snapshot.State == client.StateRunning:
					display.show(snapshot)
				case err == nil:
					stopWatching()
				case watchCtx.Err() == nil:
					display.sayOnce("Waiting: the server is not answering. The job goes on when it does.")
				}
				cancel()
			}
		}
	}()
	result, err := jobs.Wait(watchCtx, ref)
	if err != nil && watchCtx.Err() != nil {
		// A server can miss telling a waiting client of the end, which the watcher then sees first.
		result, err = jobs.Wait(ctx, ref)
	}
	stopWatching()
	<-watched
	if result != nil {
		display.showPlan(result.Plan, result.Device)
	}
	display.close(result != nil)
	return result, err
}
