package hub

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"time"

	"github.com/requant-project/requant/job"
)

const accessHint = "if the repository is gated or private, accept its terms on the Hub and set HF_TOKEN"

// statusError is a reply that is not a success.
type statusError struct {
	code int
	// cause is the Hub's X-Error-Code, such as GatedRepo. A mirror may give none.
	cause string
	// fromHub is false for the file server that the Hub redirects to, where a 403 is only an expired address.
	fromHub  bool
	hadToken bool
	// wait is how long the server asks us to wait before a retry.
	wait time.Duration
}

func (e statusError) Error() string {
	status := fmt.Sprintf("%d %s", e.code, http.StatusText(e.code))
	answer := "the Hub answered " + status
	switch {
	case !e.fromHub:
		return "the Hub's file server answered " + status
	case e.code == http.StatusUnauthorized && e.hadToken:
		return answer + ": the token is wrong or has expired; run `hf auth login`, or set HF_TOKEN to a new one"
	case e.isDenial():
		return answer + ": check the name; " + accessHint
	case e.cause == "RevisionNotFound":
		return answer + ": the repository has no such revision"
	case e.isNotFound():
		return answer + ": no such repository, revision or file; " + accessHint
	case e.code == http.StatusTooManyRequests && !e.hadToken:
		return answer + "; its limit is higher if you set HF_TOKEN"
	}
	return answer
}

func (e statusError) isDenial() bool {
	return e.fromHub && (e.code == http.StatusUnauthorized || e.code == http.StatusForbidden)
}

func (e statusError) isNotFound() bool { return e.fromHub && e.code == http.StatusNotFound }

func statusOf(err error) statusError {
	status, _ := errors.AsType[statusError](err)
	return status
}

// refuseIfInaccessible turns a 401, 403 or 404 from the Hub into a refusal, which is not retried.
func refuseIfInaccessible(err error) error {
	if status := statusOf(err); status.isDenial() || status.isNotFound() {
		return job.Refuse("%w", err)
	}
	return err
}

// usedUpLimit matches a RateLimit header, such as `"api";r=0;t=55`, that has no requests left for t seconds.
var usedUpLimit = regexp.MustCompile(`;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)`)

// requestedWait reads how long a reply asks us to wait. All have a RateLimit header, but only a 429's counts.
func requestedWait(response *http.Response) time.Duration {
	limit := usedUpLimit.FindStringSubmatch(response.Header.Get("RateLimit"))
	if limit != nil && response.StatusCode == http.StatusTooManyRequests {
		seconds, _ := strconv.ParseInt(limit[1], 10, 32) // too large a number gives the largest
		return time.Duration(seconds+1) * time.Second    // the Hub rounds down
	}
	retryAfter := response.Header.Get("Retry-After")
	if date, err := http.ParseTime(retryAfter); err == nil {
		return time.Until(date)
	}
	seconds, _ := strconv.ParseInt(retryAfter, 10, 32)
	return time.Duration(seconds) * time.Second
}

// errHiddenDigest is how the Hub lists the large files of a gated repository to a user who has no access.
var errHiddenDigest = errors.New("the Hub hides the digest")

// canUseCache reports whether a cached copy may be used after a failure to list a repository. As in
// huggingface_hub, it may unless the revision is gone: a token that has expired does not lock the cache.
func canUseCache(ctx context.Context, err error) bool {
	status := statusOf(err)
	isInaccessible := status.isDenial() || status.isNotFound() || errors.Is(err, errHiddenDigest)
	return ctx.Err() == nil && status.cause != "RevisionNotFound" && (isInaccessible || !job.IsRefusal(err))
}

// UnknownError wraps a failure that gave no sign that the repository exists, so its name may be a mistyped path.
type UnknownError struct {
	error
	// IsAbsent is set if the Hub was asked, and has no such repository that this user may see.
	IsAbsent bool
}

func (e UnknownError) Unwrap() error { return e.error }

// markUnknown wraps a failure to find a repository, unless the Hub or the cache knows its name.
func (c cache) markUnknown(err error) error {
	status := statusOf(err)
	_, statErr := os.Stat(c.path())
	hubKnowsIt := status.cause == "GatedRepo" || status.cause == "RevisionNotFound" || errors.Is(err, errHiddenDigest)
	if statErr == nil || hubKnowsIt {
		return err
	}
	// Without a token, the Hub answers 401 for a repository that does not exist.
	return UnknownError{err, status.isNotFound() || status.code == http.StatusUnauthorized && !status.hadToken}
}
