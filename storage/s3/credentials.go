package s3

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	awscredentials "github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
)

// errNoCredentials leaves out the provider's own error, which may quote what a credential process printed.
var errNoCredentials = errors.New("this worker's AWS credentials could not be obtained or renewed: " +
	"check AWS_PROFILE and the role, login or process that it names")

// credentials hands out what requests are signed with.
type credentials struct {
	// reload reads the AWS files again, where another program may have put a new session token. It may be nil.
	reload     func(context.Context) (aws.Config, error)
	haveWorked atomic.Bool

	mutex    sync.Mutex
	provider aws.CredentialsProvider
	// areAbsent is set once no credentials were found, so that each request does not look again.
	areAbsent bool
	// version counts renewals, so that requests which fail together renew only once.
	version int
}

// identity is the credentials of one request.
type identity struct {
	// signWith is nil for an unsigned request, which is what a public bucket takes.
	signWith aws.CredentialsProvider
	version  int
}

func (c *credentials) get(ctx context.Context) (identity, error) {
	c.mutex.Lock()
	provider, areAbsent, found := c.provider, c.areAbsent, identity{version: c.version}
	c.mutex.Unlock()
	if areAbsent || provider == nil || aws.IsCredentialsProvider(provider, aws.AnonymousCredentials{}) {
		return found, nil
	}
	keys, err := provider.Retrieve(ctx)
	switch {
	case err == nil:
		found.signWith = awscredentials.StaticCredentialsProvider{Value: keys}
		return found, nil
	case ctx.Err() != nil:
		return found, ctx.Err()
	case !aws.IsCredentialsProvider(provider, (*ec2rolecreds.Provider)(nil)):
		return found, errNoCredentials
	}
	// The instance role is what the SDK tries when nothing is configured.
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.areAbsent = c.version == found.version
	return found, nil
}

// renew drops the cached credentials after a request with them has failed.
func (c *credentials) renew(ctx context.Context, failed identity) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if failed.version != c.version {
		return
	}
	c.version++
	c.areAbsent = false
	if cache, isCached := c.provider.(*aws.CredentialsCache); isCached {
		cache.Invalidate()
	}
	if c.reload == nil {
		return
	}
	if settings, err := c.reload(ctx); err == nil { // the files may be half written; the next renewal reads them again
		c.provider = settings.Credentials
	}
}
