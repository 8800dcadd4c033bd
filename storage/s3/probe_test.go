package s3

import (
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/storage"
)

func TestProbeNamesWhatAServerLacksAndDeletesOnlyItsOwn(t *testing.T) {
	ignoring := func(header string) func(*http.Request) bool {
		return func(request *http.Request) bool {
			request.Header.Del(header)
			return false
		}
	}
	for want, isDenied := range map[string]func(*http.Request) bool{
		"":                      func(*http.Request) bool { return false },
		"cannot be written":     func(request *http.Request) bool { return request.Method == http.MethodPut },
		"a copy":                func(request *http.Request) bool { return request.Header.Get("X-Amz-Copy-Source") != "" },
		"multipart upload":      func(request *http.Request) bool { return request.URL.Query().Has("partNumber") },
		"ignores If-None-Match": ignoring("If-None-Match"),
		"ignores If-Match":      ignoring("If-Match"),
	} {
		fake := newFakeServer()
		theirs := []string{"top/.requant-doctor-of-another", "top/model.safetensors"}
		for _, key := range theirs {
			fake.put(key, []byte("kept"))
		}
		server := httptest.NewServer(http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
			if isDenied(request) {
				answer(response, http.StatusForbidden, "AccessDenied")
				return
			}
			fake.ServeHTTP(response, request)
		}))
		err := storage.Probe(t.Context(), signingStore(server.URL, fixedKeys), "s3://bucket/top")
		server.Close()
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
		if left := slices.Sorted(maps.Keys(fake.objects)); !slices.Equal(left, theirs) || len(fake.uploads) > 0 {
			t.Errorf("%q: the bucket holds %v and %d uploads", want, left, len(fake.uploads))
		}
	}
}
