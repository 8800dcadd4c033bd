package s3

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/internal/stall"
)

const objectURL = "s3://bucket/object"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func answer(response http.ResponseWriter, status int, code string) {
	response.WriteHeader(status)
	fmt.Fprintf(response, "<Error><Code>%s</Code><Message>about the key hunter2</Message></Error>", code)
}

// guarded serves a bucket that holds objectURL, behind a guard that may answer in its place.
func guarded(t *testing.T, guard func(http.ResponseWriter, *http.Request) (answered bool)) (endpoint string) {
	fake := newFakeServer()
	fake.put("object", []byte("content"))
	server := httptest.NewServer(http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
		if !guard(response, request) {
			fake.ServeHTTP(response, request)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func withoutDelays(store *Store) *Store {
	store.backOff = func(int) time.Duration { return 0 }
	return store
}

func keysOf(name string) aws.Credentials {
	return aws.Credentials{AccessKeyID: name, SecretAccessKey: "hunter2"}
}

func signingStore(endpoint string, keys func() (aws.Credentials, error)) *Store {
	provider := aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) { return keys() })
	return withoutDelays(New(aws.Config{BaseEndpoint: &endpoint, Credentials: aws.NewCredentialsCache(provider)}))
}

func fixedKeys() (aws.Credentials, error) { return keysOf("KEY"), nil }

// storeFromFiles has no settings but a credentials file, which does not exist yet. It looks for no instance role.
func storeFromFiles(t *testing.T, endpoint string) (open func() *Store, credentialsFile string) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	credentialsFile = filepath.Join(t.TempDir(), "credentials")
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", credentialsFile)
	t.Setenv("AWS_CONFIG_FILE", credentialsFile+".config")
	t.Setenv("AWS_ENDPOINT_URL", endpoint)
	return func() *Store {
		store, err := FromEnvironment(t.Context())
		must(t, err)
		return withoutDelays(store)
	}, credentialsFile
}

// operations are one of each way to reach a server.
var operations = map[string]func(context.Context, *Store) error{
	"stat": func(ctx context.Context, s *Store) error { _, err := s.Stat(ctx, objectURL); return err },
	"list": func(ctx context.Context, s *Store) error { _, err := s.List(ctx, "s3://bucket"); return err },
	"open": func(ctx context.Context, s *Store) error { _, err := storage.ReadFile(ctx, s, objectURL); return err },
	"swap": func(ctx context.Context, s *Store) error { return s.Swap(ctx, "s3://bucket/claim", "", []byte("mine")) },
	"move": func(ctx context.Context, s *Store) error { return s.Move(ctx, objectURL, "s3://bucket/moved") },
	"range": func(ctx context.Context, s *Store) error {
		return s.ReadAt(ctx, objectURL, etagOf([]byte("content")), make([]byte, 3), 1)
	},
	"write": func(ctx context.Context, s *Store) error {
		return storage.WriteFile(ctx, s, "s3://bucket/new", []byte("new"))
	},
	"remove": func(ctx context.Context, s *Store) error { return s.RemoveAll(ctx, objectURL) },
}

func wantRetryable(t *testing.T, name string, err error, phrase string) {
	t.Helper()
	if err == nil || job.IsRefusal(err) || errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist) ||
		!strings.Contains(err.Error(), phrase) || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("%s: want a retryable error with %q, got %v", name, phrase, err)
	}
}

func TestSilentServer(t *testing.T) {
	for name, operation := range operations {
		ctx, cancel := context.WithCancel(t.Context())
		ended := make(chan struct{})
		store := signingStore(guarded(t, func(http.ResponseWriter, *http.Request) bool {
			cancel()
			<-ended
			return true
		}), fixedKeys)
		store.http.silence = time.Hour
		if err := operation(ctx, store); !errors.Is(err, context.Canceled) {
			t.Errorf("%s, cancelled: %v", name, err)
		}
		store.http.silence = 5 * time.Millisecond
		wantRetryable(t, name, operation(t.Context(), store), stall.ErrSilent.Error())
		close(ended)
	}
}

func TestReplyThatStallsIsFetchedAgain(t *testing.T) {
	var requests atomic.Int32
	store := signingStore(guarded(t, func(response http.ResponseWriter, request *http.Request) bool {
		if requests.Add(1) > 1 {
			return false
		}
		response.Header().Set("Content-Length", "3")
		fmt.Fprint(response, "o")
		response.(http.Flusher).Flush()
		<-request.Context().Done()
		return true
	}), fixedKeys)
	store.http.silence = 300 * time.Millisecond
	must(t, operations["range"](t.Context(), store))
}

func TestRejectedCredentialsAreRenewed(t *testing.T) {
	for code, status := range map[string]int{"AccessDenied": http.StatusForbidden, "ExpiredToken": http.StatusBadRequest} {
		for name, operation := range operations {
			endpoint := guarded(t, func(response http.ResponseWriter, request *http.Request) bool {
				isStale := strings.Contains(request.Header.Get("Authorization"), "=KEY1/")
				if isStale {
					answer(response, status, code)
				}
				return isStale
			})
			var issued atomic.Int32
			rotating := signingStore(endpoint, func() (aws.Credentials, error) {
				return keysOf(fmt.Sprint("KEY", issued.Add(1))), nil
			})
			if err := operation(t.Context(), rotating); err != nil {
				t.Errorf("%s after %s: %v", name, code, err)
			}
			stale := signingStore(endpoint, func() (aws.Credentials, error) { return keysOf("KEY1"), nil })
			wantRetryable(t, name+" after "+code, operation(t.Context(), stale), "AWS credentials")
		}
	}
}

func TestFailedRefreshIsRetried(t *testing.T) {
	failures := 0
	store := signingStore(guarded(t, func(_ http.ResponseWriter, request *http.Request) bool {
		if request.Header.Get("Authorization") == "" {
			t.Error("a worker that has credentials sent an unsigned request")
		}
		return false
	}), func() (aws.Credentials, error) {
		if failures > 0 {
			failures--
			return aws.Credentials{}, errors.New("the process printed hunter2")
		}
		keys := keysOf("KEY")
		keys.CanExpire = true // and has, so that each request refreshes
		return keys, nil
	})
	must(t, operations["stat"](t.Context(), store))
	failures = maxAttempts - 1
	must(t, operations["stat"](t.Context(), store))
	failures = maxAttempts
	wantRetryable(t, "stat", operations["stat"](t.Context(), store), "could not be obtained or renewed")
}

func TestWithoutCredentialsOnlyPublicBucketsAreRead(t *testing.T) {
	open, credentialsFile := storeFromFiles(t, guarded(t, func(response http.ResponseWriter, request *http.Request) bool {
		signature := request.Header.Get("Authorization")
		isDenied := signature != ""
		if strings.HasPrefix(request.URL.Path, "/private") {
			isDenied = !strings.Contains(signature, "=NEW/")
		}
		if isDenied {
			answer(response, http.StatusForbidden, "AccessDenied")
		}
		return isDenied
	}))
	store := open()
	for _, name := range []string{"stat", "list", "open", "range"} {
		must(t, operations[name](t.Context(), store))
	}
	_, err := store.Stat(t.Context(), "s3://private/object")
	wantRetryable(t, "no credentials", err, "no working AWS credentials")

	// A running worker picks up what another program writes to the credentials file.
	for key, works := range map[string]bool{"OLD": false, "NEW": true} {
		must(t, os.WriteFile(credentialsFile, []byte("[default]\naws_access_key_id=OLD\naws_secret_access_key=hunter2\n"),
			0o600))
		store = open()
		must(t, os.WriteFile(credentialsFile,
			[]byte("[default]\naws_access_key_id="+key+"\naws_secret_access_key=hunter2\n"), 0o600))
		if _, err := store.Stat(t.Context(), "s3://private/object"); (err == nil) != works {
			t.Errorf("with the key %s: %v", key, err)
		}
	}
}

func TestEachBucketIsAskedInItsOwnRegion(t *testing.T) {
	for code, status := range map[string]int{"PermanentRedirect": http.StatusMovedPermanently,
		"AuthorizationHeaderMalformed": http.StatusBadRequest} {
		for name, operation := range operations {
			var misdirected atomic.Int32
			store := signingStore(guarded(t, func(response http.ResponseWriter, request *http.Request) bool {
				region := "eu-west-3"
				if strings.HasPrefix(request.URL.Path, "/near") {
					region = "us-east-1"
				}
				if strings.Contains(request.Header.Get("Authorization"), "/"+region+"/") {
					return false
				}
				misdirected.Add(1)
				if status == http.StatusMovedPermanently || strings.Trim(request.URL.Path, "/") == "bucket" {
					response.Header().Set("X-Amz-Bucket-Region", region)
				}
				answer(response, status, code)
				return true
			}), fixedKeys)
			if err := operation(t.Context(), store); err != nil {
				t.Errorf("%s after %s: %v", name, code, err)
			}
			misdirected.Store(0)
			for _, bucket := range []string{"s3://near", "s3://bucket"} {
				if _, err := store.List(t.Context(), bucket); err != nil || misdirected.Load() > 0 {
					t.Errorf("%s after %s: %d requests went to the wrong region, %v", bucket, code, misdirected.Load(), err)
				}
			}
		}
	}
}
