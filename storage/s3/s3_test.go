package s3

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
)

func storeOf(t *testing.T, fake *fakeServer) *Store {
	server := httptest.NewServer(fake)
	t.Cleanup(server.Close)
	return New(aws.Config{BaseEndpoint: &server.URL, Credentials: aws.AnonymousCredentials{}})
}

func TestContract(t *testing.T) {
	fake := newFakeServer()
	storagetest.Run(t, storeOf(t, fake), "s3://bucket/top")
	if len(fake.uploads) > 0 {
		t.Errorf("%d uploads were neither finished nor freed", len(fake.uploads))
	}
}

// The server holds each part until all have arrived, so an upload that waited for one would never end.
func TestPartsAreSentWhileTheWriterGoesOn(t *testing.T) {
	const parts = 3
	var arrivals sync.WaitGroup
	arrivals.Add(parts)
	fake := newFakeServer()
	fake.before = func(request *http.Request) {
		if request.URL.Query().Has("partNumber") {
			arrivals.Done()
			arrivals.Wait()
		}
	}
	content := bytes.Repeat([]byte("seven b"), parts*minPartSize/7)
	if err := storage.WriteFile(t.Context(), storeOf(t, fake), "s3://bucket/shard", content); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(fake.objects["shard"].data, content) {
		t.Error("the object differs from what was written")
	}
}
