package s3

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/requant-project/requant/storage/storagetest"
)

var signedHeaders = regexp.MustCompile(`SignedHeaders=([^,]+)`)

// isSignedRightly signs a request again as it arrived.
func isSignedRightly(request *http.Request) bool {
	again, _ := http.NewRequestWithContext(request.Context(), request.Method, "http://"+request.Host+request.RequestURI, nil)
	for name := range strings.SplitSeq(signedHeaders.FindStringSubmatch(request.Header.Get("Authorization"))[1], ";") {
		if name == "content-length" {
			again.ContentLength = request.ContentLength
		} else if name != "host" {
			again.Header[http.CanonicalHeaderKey(name)] = request.Header.Values(name)
		}
	}
	when, _ := time.Parse("20060102T150405Z", request.Header.Get("X-Amz-Date"))
	signer := v4.NewSigner(func(options *v4.SignerOptions) { options.DisableURIPathEscaping = true })
	err := signer.SignHTTP(request.Context(), keysOf("KEY"), again, request.Header.Get("X-Amz-Content-Sha256"), "s3",
		"us-east-1", when)
	return err == nil && again.Header.Get("Authorization") == request.Header.Get("Authorization")
}

// likeGoogle puts the ways in which Google Cloud Storage differs from S3 in front of a fake server.
func likeGoogle(t *testing.T, fake *fakeServer) *Store {
	server := httptest.NewServer(http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
		response.Header().Set("X-GUploader-UploadID", "any")
		request.Header.Set("Accept-Encoding", request.Header.Get("Accept-Encoding")+",gzip(gfe)")
		_, key, _ := strings.Cut(request.URL.Path[1:], "/")
		fake.mutex.Lock()
		generation := fmt.Sprint(fake.objects[key].generation)
		fake.mutex.Unlock()
		response.Header().Set("X-Goog-Generation", generation)
		if request.Method == http.MethodPut {
			request.Header.Del("If-Match")
			request.Header.Del("If-None-Match")
		}
		switch wanted := request.Header.Get(generationMatch); {
		case wanted != "" && strings.Contains(fmt.Sprint(request.Header), "X-Amz-"):
			answer(response, http.StatusBadRequest, "ExcessHeaderValues")
		case wanted == "" && !isSignedRightly(request):
			answer(response, http.StatusForbidden, "SignatureDoesNotMatch")
		case wanted != "" && wanted != generation:
			answer(response, http.StatusPreconditionFailed, "PreconditionFailed")
		case request.Header.Get("X-Amz-Copy-Source-Range") != "", request.URL.Query().Has("x-id"):
			answer(response, http.StatusBadRequest, "NotImplemented")
		default:
			fake.ServeHTTP(response, request)
		}
	}))
	t.Cleanup(server.Close)
	return signingStore(server.URL, fixedKeys)
}

func TestContractOnAMockOfGoogle(t *testing.T) {
	fake := newFakeServer()
	store := likeGoogle(t, fake)
	store.copyPartSize = 1 << 20
	storagetest.Run(t, store, "s3://bucket/top")

	fake.put("claim", []byte("taken"))
	if err := likeGoogle(t, fake).Swap(t.Context(), "s3://bucket/claim", "", nil); err == nil {
		t.Error("a store's very first request replaced a claim")
	}
}

func TestOwnSignerAgreesWithTheSDK(t *testing.T) {
	now, payloadHash := time.Date(2025, 3, 4, 5, 6, 7, 0, time.UTC), fmt.Sprintf("%x", sha256.Sum256(nil))
	request := httptest.NewRequestWithContext(t.Context(), http.MethodPut, "/bucket/a%20b%2B%C3%A9/claim.json", nil)
	request.Header.Set("X-Amz-Meta-Any", "7")
	if signWithPrefix(request, "x-amz-", keysOf("KEY"), payloadHash, "us-east-1", now); !isSignedRightly(request) {
		t.Errorf("the SDK would not sign it as %s", request.Header.Get("Authorization"))
	}
}

func TestMoveUsesWhicheverCopyTheServerHas(t *testing.T) {
	isPartCopy := func(request *http.Request) bool { return request.Header.Get("X-Amz-Copy-Source-Range") != "" }
	isCopy := func(request *http.Request) bool { return request.Header.Get("X-Amz-Copy-Source") != "" }
	for name, test := range map[string]struct {
		lacks        func(*http.Request) bool
		status       int
		wantDownload bool
	}{
		"every copy":          {lacks: func(*http.Request) bool { return false }},
		"no part copy":        {isPartCopy, http.StatusBadRequest, false},
		"part copies ignored": {isPartCopy, http.StatusOK, false},
		"no copy":             {isCopy, http.StatusNotImplemented, true},
	} {
		fake, content, downloaded := newFakeServer(), []byte("longer than two parts"), false
		fake.put("from", content)
		server := httptest.NewServer(http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
			switch {
			case test.lacks(request) && test.status == http.StatusOK:
			case test.lacks(request):
				answer(response, test.status, "NotImplemented")
			default:
				if request.Method == http.MethodGet && request.URL.Path == "/bucket/from" {
					downloaded = true
				}
				fake.ServeHTTP(response, request)
			}
		}))
		store := signingStore(server.URL, fixedKeys)
		store.copyPartSize = 8
		err := store.Move(t.Context(), "s3://bucket/from", "s3://bucket/to")
		server.Close()
		if err != nil || !bytes.Equal(fake.objects["to"].data, content) || len(fake.objects) != 1 ||
			len(fake.uploads) > 0 || downloaded != test.wantDownload {
			t.Errorf("%s: objects %v, uploads %v, downloaded %v, %v", name, fake.objects, fake.uploads, downloaded, err)
		}
	}
}
