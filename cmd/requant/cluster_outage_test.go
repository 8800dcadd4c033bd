//go:build cluster

package main

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/client"
)

func TestClusterWaitsForCredentialsToWorkAgain(t *testing.T) {
	s := newSandbox(t)
	o := s.objectStore()
	local := s.plainSource("plain", 6, 4096)
	source := o.upload(local, "plain")
	expired := false
	o.setIntercept(func(response http.ResponseWriter, request *http.Request) bool {
		if expired = expired || strings.Contains(request.URL.Path, "/00004."); expired {
			response.WriteHeader(http.StatusForbidden)
			fmt.Fprint(response, "<Error><Code>AccessDenied</Code></Error>")
		}
		return expired
	})
	s.devServer()
	s.worker("--allow", bucketURL)
	id := s.submit(conversion(source, bucketURL+"/out", "f32", oneTensorEach)...)
	// Any other error ends a job at the fifth attempt.
	s.await(client.New(s.connect()), id, func(snapshot *client.Snapshot) bool {
		return slices.ContainsFunc(snapshot.Retries, func(retry client.Retry) bool {
			return retry.Attempt > 6 && strings.Contains(retry.Cause, "credentials")
		})
	})
	o.setIntercept(nil)
	s.run(0, "status", id, "--wait")
	o.wantSameAsLocal("out", conversion(local, s.path("local"), "f32", oneTensorEach))
}
