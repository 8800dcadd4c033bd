package s3

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
)

// generationMatch is Google Cloud Storage's header for a conditional write. It does not honour S3's.
const generationMatch = "X-Goog-If-Generation-Match"

// portableSigner signs requests in a way that Google Cloud Storage accepts too.
type portableSigner struct{ s3.HTTPSignerV4 }

func (s portableSigner) SignHTTP(ctx context.Context, keys aws.Credentials, request *http.Request,
	payloadHash, service, region string, now time.Time, options ...func(*v4.SignerOptions),
) error {
	// Only this SDK adds x-id, and not every server ignores it.
	query := request.URL.Query()
	query.Del("x-id")
	request.URL.RawQuery = query.Encode()
	if request.Header.Get(generationMatch) != "" {
		// Google refuses a request that has both x-amz- and x-goog- headers.
		maps.DeleteFunc(request.Header, func(name string, _ []string) bool { return strings.HasPrefix(name, "X-Amz-") })
		signWithPrefix(request, "x-goog-", keys, payloadHash, region, now)
		return nil
	}
	// Google's front end rewrites Accept-Encoding before the signature is checked, so it is sent unsigned.
	if encodings := request.Header["Accept-Encoding"]; encodings != nil {
		request.Header.Del("Accept-Encoding")
		defer func() { request.Header["Accept-Encoding"] = encodings }()
	}
	return s.HTTPSignerV4.SignHTTP(ctx, keys, request, payloadHash, service, region, now, options...)
}

// signWithPrefix is Signature Version 4 for a request without a query, under another prefix for its headers.
// The SDK's signer cannot do this: it always adds X-Amz-Date.
func signWithPrefix(request *http.Request, prefix string, keys aws.Credentials, bodyHash, region string, at time.Time) {
	stamp := at.UTC().Format("20060102T150405Z")
	request.Header.Set(prefix+"date", stamp)
	request.Header.Set(prefix+"content-sha256", bodyHash)
	signed := map[string]string{"host": cmp.Or(request.Host, request.URL.Host)}
	for name := range request.Header {
		if lower := strings.ToLower(name); strings.HasPrefix(lower, prefix) {
			signed[lower] = request.Header.Get(name)
		}
	}
	names := slices.Sorted(maps.Keys(signed))
	canonical := []string{request.Method, request.URL.EscapedPath(), ""}
	for _, name := range names {
		canonical = append(canonical, name+":"+signed[name])
	}
	canonical = append(canonical, "", strings.Join(names, ";"), bodyHash)

	scope := []string{at.UTC().Format("20060102"), region, "s3", "aws4_request"}
	digest := sha256.Sum256([]byte(strings.Join(canonical, "\n")))
	toSign := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", stamp, strings.Join(scope, "/"), digest)
	signature := []byte("AWS4" + keys.SecretAccessKey)
	for _, message := range append(scope, toSign) {
		mac := hmac.New(sha256.New, signature)
		mac.Write([]byte(message))
		signature = mac.Sum(nil)
	}
	request.Header.Set("Authorization", fmt.Sprintf("AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%x",
		keys.AccessKeyID, strings.Join(scope, "/"), strings.Join(names, ";"), signature))
}
