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
	result, err := follow(ctx, server.jobs, ref)
	switch {
	case ctx.Err() != nil && result == nil && server.private:
		return errors.New("interrupted; finished shards are kept, and the same command resumes")
	case ctx.Err() != nil && result == nil:
		return fmt.Errorf("no longer following job %s, which goes on; the same command follows it again, and `requant cancel %[1]s` stops it", ref.ID)
	}
	return a.conclude(result, err)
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

// follow shows a job's progress until it ends.
func follow(ctx context.Context, jobs *client.Client, ref client.Ref) (*job.Result, error) {
	watchCtx, stopWatching := context.WithCancel(ctx)
	display, watched := newDisplay(os.Stderr), make(chan struct{})
	go func() {
		defer close(watched)
		// The first looks come quickly, so that even a short job shows its plan.
		for pause := 30 * time.Millisecond; watchCtx.Err() == nil; pause = min(2*pause, 400*time.Millisecond) {
			select {
			case <-watchCtx.Done():
			case <-time.After(pause):
				if snapshot, err := jobs.Status(watchCtx, ref); err == nil && snapshot.State == client.StateRunning {
					display.show(snapshot)
				}
			}
		}
	}()
	result, err := jobs.Wait(ctx, ref)
	stopWatching()
	<-watched
	display.close(result != nil)
	return result, err
}
