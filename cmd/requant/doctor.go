package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/internal/build"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/worker"
)

type checkResult struct {
	Subject string `json:"subject"`
	Passed  bool   `json:"passed"`
	Detail  string `json:"detail"`
}

func (a *app) doctorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "doctor [FOLDER or s3://PREFIX]...",
		Short: "Check the CPU, the GPU driver, the server and storage",
		Long: "Check the CPU, the GPU driver and the server, and write, move, read and delete a small file in each\n" +
			"place named (default: here). In a bucket, also try a multipart upload of 8 MiB and conditional writes.",
		RunE: func(command *cobra.Command, places []string) error {
			ctx, cancel := context.WithTimeout(command.Context(), time.Minute)
			defer cancel()
			var found []checkResult
			add := func(subject, detail string, err error) {
				if err != nil {
					detail = err.Error()
				}
				found = append(found, checkResult{subject, err == nil, detail})
			}
			add("Version", build.Version(), nil)
			processor, err := worker.DescribeDevice("cpu")
			add("CPU", processor.Name, err)
			switch passed, err := worker.TestGPUs(); {
			case len(passed) == 0:
				add("GPU", "none", err)
			case err != nil:
				add("GPU", "", err)
				fallthrough
			default:
				add("GPU", strings.Join(passed, ", ")+": self-test passed", nil)
			}
			detail, err := a.checkServer(ctx)
			add("Server", detail, err)
			if len(places) == 0 {
				places = []string{"."}
			}
			for _, place := range places {
				detail, err = checkStorage(command.Context(), place) // a store gives up on a silent server by itself
				add("Storage", detail, err)
			}
			return a.printCheckResults(found)
		},
	}
}

func (a *app) printCheckResults(found []checkResult) error {
	passed := !slices.ContainsFunc(found, func(d checkResult) bool { return !d.Passed })
	err := a.print(map[string]any{"passed": passed, "checks": found}, func() {
		t := newTable()
		defer t.Flush()
		for _, d := range found {
			mark := "FAIL"
			if d.Passed {
				mark = "ok"
			}
			t.row("%s\t%s\t%s", mark, d.Subject, d.Detail)
		}
	})
	if err == nil && !passed {
		err = errors.New("not every check passed")
	}
	return err
}

func (a *app) checkServer(ctx context.Context) (string, error) {
	server, err := a.sharedServer(ctx)
	if errors.Is(err, errNoServer) {
		return "none is configured or running, so each command starts its own", nil
	}
	if err != nil {
		return "", err
	}
	defer server.close()
	workers, err := server.jobs.Workers(ctx)
	if err != nil {
		return "", err
	}
	where := fmt.Sprintf("%s, namespace %s", server.Address, server.Namespace)
	if len(workers) == 0 {
		return "", fmt.Errorf("%s answers, but no worker is polling the task queue %q", where, job.Queue)
	}
	var devices []string
	for _, polling := range workers {
		devices = append(devices, polling.Devices...)
	}
	return fmt.Sprintf("%s, %s: %s", where, plural(len(workers), "worker"), strings.Join(devices, "; ")), nil
}

func checkStorage(ctx context.Context, place string) (string, error) {
	place, err := storage.Absolute(place)
	if err != nil {
		return "", err
	}
	if err := storage.Probe(ctx, opener.Store, place); err != nil {
		return "", err
	}
	if storage.IsURL(place) {
		return place + " can be written, and does copies, multipart uploads and conditional writes", nil
	}
	room, err := opener.Store.Room(ctx, place)
	if room == storage.Unlimited {
		return place + " can be written", err
	}
	return fmt.Sprintf("%s can be written, and has %v free", place, job.ByteSize(room)), err
}
