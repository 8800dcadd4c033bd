package activities

import (
	"errors"
	"fmt"
	"io"
	"syscall"
	"testing"

	"go.temporal.io/sdk/temporal"

	"github.com/requant-project/requant/job"
)

func TestOnlyPassingFaultsAreTriedAgain(t *testing.T) {
	for _, c := range []struct {
		err      error
		failures int
		kind     string
		final    bool
	}{
		{&job.UsageError{Flag: "to", Problem: "is wrong"}, 1, job.ErrorUsage, true},
		{job.Refuse("holds NaN"), 1, job.ErrorRefused, true},
		{syscall.ENOSPC, 1, job.ErrorFailed, true},
		{syscall.EACCES, 1, job.ErrorFailed, true},
		{io.ErrUnexpectedEOF, maxFailures - 1, job.ErrorFailed, false},
		{io.ErrUnexpectedEOF, maxFailures, job.ErrorFailed, true},
		{blameWorker(job.Refuse("cannot see the folder")), 1, job.ErrorFailed, false},
	} {
		wrapped := fmt.Errorf("shard 3: %w", c.err)
		got, found := errors.AsType[*temporal.ApplicationError](classify(t.Context(), wrapped, c.failures))
		if !found || got.Type() != c.kind || got.NonRetryable() != c.final || got.Message() != wrapped.Error() {
			t.Errorf("failure %d with %q becomes %v", c.failures, c.err, got)
		}
	}
}
