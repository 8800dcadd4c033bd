package client

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"go.temporal.io/api/workflowservice/v1"

	"github.com/requant-project/requant/job"
)

// Filter picks jobs. Its zero value picks them all.
type Filter struct {
	State State
	// Text holds words that must all occur in a job's id, source, output or format, in any case.
	Text string
}

// allJobs is the query for requant's workflows.
const allJobs = "WorkflowType IN ('" + job.WorkflowConvert + "', '" + job.WorkflowValidate + "')"

// statuses lists the workflow statuses that a job in each state can have.
var statuses = map[State]string{
	"":             "!= 'ContinuedAsNew'",
	StateRunning:   "= 'Running'",
	StatePassed:    "= 'Completed'",
	StateStopped:   "= 'Failed'",
	StateFailed:    "IN ('Failed', 'TimedOut')",
	StateCancelled: "IN ('Canceled', 'Terminated')",
}

func (f Filter) matches(summary Summary) bool {
	if f.State != "" && summary.State != f.State {
		return false
	}
	source, target, to := summary.Subject()
	text := strings.ToLower(strings.Join([]string{summary.ID, source, target, to}, " "))
	words := strings.Fields(strings.ToLower(f.Text))
	return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
}

// A cluster cannot search memos, so Search reads through them: scanSize in a request, and up to maxScans requests.
// By default it allows ten of them a second, so they are few and large.
const (
	scanSize = 1000
	maxScans = 5
)

// cursor is a place in the server's list: a page, and how many of its matches have been returned.
type cursor struct {
	Page []byte `json:"page,omitempty"`
	Skip int    `json:"skip,omitempty"`
}

// Page is a part of the list of jobs: running ones first, then the most recently ended.
type Page struct {
	Jobs []Summary
	// Next fetches the page after, if there is one, with the same filter and size.
	Next []byte
}

// Search returns up to size of the jobs that a filter picks, from the Next of the page before.
// Where matches are rare, a page may be short and still have a Next.
func (c *Client) Search(ctx context.Context, filter Filter, size int, next []byte) (Page, error) {
	status, known := statuses[filter.State]
	if !known {
		problem := fmt.Sprintf("must be running, passed, stopped, failed or cancelled, not %q", filter.State)
		return Page{}, &job.UsageError{Flag: "state", Problem: problem}
	}
	var at cursor
	if len(next) > 0 && json.Unmarshal(next, &at) != nil {
		return Page{}, &job.UsageError{Flag: "next", Problem: "must come from the page before"}
	}
	query := allJobs + " AND ExecutionStatus " + status
	request := &workflowservice.ListWorkflowExecutionsRequest{Query: query, PageSize: scanSize}
	if filter.Text == "" && filter.State != StateStopped && filter.State != StateFailed {
		// the server does all the filtering; the surplus shows whether a page follows
		request.PageSize = int32(2 * size)
	}
	page := Page{Jobs: []Summary{}}
	var err error
	for range maxScans {
		request.NextPageToken = at.Page
		found, err := c.temporal.ListWorkflow(ctx, request)
		if err != nil {
			return Page{}, fmt.Errorf("listing jobs: %w", err)
		}
		matched := 0
		for _, info := range found.GetExecutions() {
			summary := summarize(info)
			if !filter.matches(summary) {
				continue
			}
			if len(page.Jobs) == size {
				page.Next, err = json.Marshal(cursor{Page: at.Page, Skip: matched})
				return page, err
			}
			matched++
			if matched > at.Skip {
				page.Jobs = append(page.Jobs, summary)
			}
		}
		at = cursor{Page: found.GetNextPageToken()}
		if len(at.Page) == 0 {
			return page, nil
		}
	}
	page.Next, err = json.Marshal(at)
	return page, err
}
