package s3

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/smithy-go"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/internal/stall"
)

// reply is what is safe to keep of a server's error: the rest may quote the request's credentials.
// It is zero if the server gave no answer.
type reply struct {
	status       int
	code, region string
}

func replyOf(err error) reply {
	response, wasAnswered := errors.AsType[*awshttp.ResponseError](err)
	cause, hasCode := errors.AsType[smithy.APIError](err)
	if !wasAnswered || !hasCode {
		return reply{}
	}
	return reply{response.HTTPStatusCode(), cause.ErrorCode(), response.Response.Header.Get("X-Amz-Bucket-Region")}
}

func (r reply) Error() string { return fmt.Sprintf("S3 answered %d (%s)", r.status, r.code) }

func (r reply) isDenial() bool {
	return r.status == http.StatusUnauthorized || r.status == http.StatusForbidden
}

func (r reply) isExpired() bool {
	return slices.Contains([]string{"ExpiredToken", "TokenRefreshRequired", "InvalidToken"}, r.code)
}

// isBareBadRequest is true of a 400 to a HEAD request, which has no body to say if the token or the region was wrong.
func (r reply) isBareBadRequest() bool { return r.code == "BadRequest" }

func (r reply) mayBeWrongRegion() bool {
	return r.status == http.StatusMovedPermanently || r.isBareBadRequest() ||
		r.code == "AuthorizationHeaderMalformed" || r.code == "IllegalLocationConstraintException"
}

// isUnsupported reports whether an error from send says that the server cannot do such a request.
func isUnsupported(err error) bool {
	r, _ := errors.AsType[reply](err)
	return slices.Contains([]int{http.StatusBadRequest, http.StatusMethodNotAllowed, http.StatusNotImplemented}, r.status)
}

// explain rewrites the error of a request. Trouble with credentials is neither a refusal nor fs.ErrPermission,
// which would both end the job: it may pass, and another worker may not have it.
func explain(url string, identity identity, err error) error {
	switch r := replyOf(err); {
	case errors.Is(err, stall.ErrSilent):
		return fmt.Errorf("%s: %w, %d times in a row: check AWS_ENDPOINT_URL and the network",
			url, stall.ErrSilent, fewAttempts)
	case r == reply{}:
		return fmt.Errorf("%s: %w", url, err)
	case r.code == "NoSuchBucket":
		return job.Refuse("%s: there is no such bucket", url)
	case r.status == http.StatusNotFound:
		return &fs.PathError{Op: "find", Path: url, Err: fs.ErrNotExist}
	case r.isDenial() && identity.signWith == nil:
		return fmt.Errorf("%s: permission denied (%s), and this worker has no working AWS credentials: "+
			"set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE", url, r.code)
	case r.isDenial():
		return fmt.Errorf("%s: permission denied (%s): check this worker's AWS credentials and the bucket's policy",
			url, r.code)
	case r.isExpired():
		return fmt.Errorf("%s: this worker's AWS credentials have expired or are not valid (%s): renew them", url, r.code)
	case r.isBareBadRequest():
		return fmt.Errorf("%s: %w: check AWS_REGION, and that this worker's AWS credentials have not expired", url, r)
	case r.mayBeWrongRegion():
		return fmt.Errorf("%s: %w: set AWS_REGION to the bucket's region", url, r)
	case r.status == http.StatusPreconditionFailed, r.status == http.StatusConflict:
		return fmt.Errorf("%s: %w", url, storage.ErrChanged)
	default:
		return fmt.Errorf("%s: %w", url, r)
	}
}
