// Command submit starts a conversion through Temporal's Go SDK and follows it. It imports
// nothing of requant: a request is a JSON object, so the same few calls work from any SDK.
//
//	TEMPORAL_ADDRESS=HOST:7233 go run ./examples/submit /models/source /models/output nf4
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/envconfig"
	"go.temporal.io/sdk/temporal"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: submit SOURCE OUTPUT FORMAT, with paths as the workers see them")
	}
	if err := convert(context.Background(), os.Args[1], os.Args[2], os.Args[3]); err != nil {
		log.Fatal(err)
	}
}

func convert(ctx context.Context, source, output, format string) error {
	options, err := envconfig.LoadDefaultClientOptions()
	if err != nil {
		return err
	}
	connection, err := client.DialContext(ctx, options)
	if err != nil {
		return err
	}
	defer connection.Close()

	// The keys are the flags of `requant convert`.
	request := map[string]any{"source": source, "output": output, "to": format, "samples": 2}
	run, err := connection.ExecuteWorkflow(ctx, client.StartWorkflowOptions{TaskQueue: "requant"}, "Convert", request)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go logPhases(ctx, connection, run.GetID())

	var result struct{ Output string }
	err = run.Get(ctx, &result)
	// The type is Gate if validation stopped the job, and otherwise Usage, Refused or Failed.
	if failure, found := errors.AsType[*temporal.ApplicationError](err); found {
		return fmt.Errorf("%s: %s", failure.Type(), failure.Message())
	}
	if err == nil {
		fmt.Println("Published", result.Output)
	}
	return err
}

func logPhases(ctx context.Context, connection client.Client, id string) {
	for ; ctx.Err() == nil; time.Sleep(2 * time.Second) {
		var status struct{ Phase string }
		if answer, err := connection.QueryWorkflow(ctx, id, "", "status"); err == nil && answer.Get(&status) == nil {
			log.Printf("job %s: %s", id, status.Phase)
		}
	}
}
