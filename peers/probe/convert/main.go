// Command convert runs the conversion workflow with no Temporal server, whose start takes far longer than a tiny model
// does. For each JSON request on standard input it prints a line of JSON, with the job's error if it had one.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"log/slog"
	"os"
	"time"

	"go.temporal.io/sdk/client"
	sdklog "go.temporal.io/sdk/log"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/testsuite"
	"go.temporal.io/sdk/worker"

	"github.com/requant-project/requant/activities"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/publish"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/workflows"
)

// answer is empty for a job that published its output.
type answer struct {
	Error     string `json:"error"`
	ErrorType string `json:"error_type"`
}

func main() {
	requests, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var request json.RawMessage
		err := requests.Decode(&request)
		if errors.Is(err, io.EOF) {
			return
		}
		if err == nil {
			err = answers.Encode(convert(request))
		}
		if err != nil {
			log.Fatal(err)
		}
	}
}

func convert(request json.RawMessage) (a answer) {
	var suite testsuite.WorkflowTestSuite
	suite.SetLogger(sdklog.NewStructuredLogger(slog.New(slog.DiscardHandler)))
	env := suite.NewTestWorkflowEnvironment()
	host := &activities.Host{Store: storage.Any{}, Cluster: oneJob{env}}
	defer host.Close()
	env.SetStartWorkflowOptions(client.StartWorkflowOptions{ID: storage.UniqueName()})
	env.SetWorkerOptions(worker.Options{DeadlockDetectionTimeout: time.Minute}) // the machine may be busy
	env.SetTestTimeout(10 * time.Minute)
	workflows.Register(env)
	env.RegisterActivity(host.On(noDevice{}))
	env.ExecuteWorkflow(job.WorkflowConvert, request, (*workflows.Progress)(nil))
	err := env.GetWorkflowError()
	if failure, isTyped := errors.AsType[*temporal.ApplicationError](err); isTyped {
		a.Error, a.ErrorType = failure.Message(), failure.Type()
	} else if err != nil {
		a.Error = err.Error()
	}
	return a
}

// oneJob is a cluster in which no other job runs.
type oneJob struct {
	env *testsuite.TestWorkflowEnvironment
}

func (oneJob) Name() string                                         { return "" }
func (oneJob) Running(context.Context, publish.Claim) (bool, error) { return false, nil }
func (oneJob) GPUSeen(context.Context) bool                         { return false }

func (c oneJob) Signal(_ context.Context, name string, value any) error {
	c.env.SignalWorkflow(name, value)
	return nil
}

// noDevice serves jobs that only read their weights back.
type noDevice struct{}

func (noDevice) Describe(string) (job.Device, error) { return job.Device{FlopsPerSecond: 1}, nil }

func (noDevice) Use(context.Context, string, func(tensor.Group) error) error {
	return errors.New(`this probe runs no model: ask for "validate": "weights"`)
}
