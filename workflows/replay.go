package workflows

import (
	"errors"
	"io"
	"slices"

	enumspb "go.temporal.io/api/enums/v1"
	historypb "go.temporal.io/api/history/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"
)

// Replay runs this build's workflow code against a history in the JSON of `temporal workflow show`.
func Replay(logger log.Logger, historyJSON io.Reader) error {
	history, err := client.HistoryFromJSON(historyJSON, client.HistoryJSONOptions{})
	if err != nil || len(history.Events) == 0 {
		return errors.New("it is not what `temporal workflow show --output json` prints")
	}
	// The replayer refuses a job that no worker has touched, though any build can take that over.
	if !slices.ContainsFunc(history.Events, func(event *historypb.HistoryEvent) bool {
		return event.EventType == enumspb.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
	}) {
		return nil
	}
	replayer := worker.NewWorkflowReplayer()
	Register(replayer)
	return replayer.ReplayWorkflowHistory(logger, history)
}
