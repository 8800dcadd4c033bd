//go:build browser

// Package browsertest drives the UI in headless Chromium, against the real command. Run it with `make test-ui`.
package browsertest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
)

const patience = 40 * time.Second

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// server is a running `requant serve`.
type server struct {
	URL         string
	Environment map[string]string
	base, token string
}

func serve(t testing.TB, environment map[string]string, flags ...string) *server {
	t.Helper()
	if os.Getenv("REQUANT") == "" {
		t.Fatal("REQUANT must name the requant program: run `make test-ui`")
	}
	command := exec.Command(os.Getenv("REQUANT"), append([]string{"serve", "--json", "--listen", "127.0.0.1:0"}, flags...)...)
	command.Env = []string{"HOME=" + t.TempDir(), "HF_HUB_OFFLINE=1"}
	for name, value := range environment {
		command.Env = append(command.Env, name+"="+value)
	}
	var log bytes.Buffer
	command.Stderr = &log
	output := must(command.StdoutPipe())(t)
	check(t, command.Start())
	t.Cleanup(func() {
		_ = command.Process.Kill() // it may have ended
		_ = command.Wait()
		if t.Failed() {
			t.Log(log.String())
		}
	})
	s := &server{}
	check(t, json.NewDecoder(output).Decode(s))
	address := must(url.Parse(s.URL))(t)
	s.base, s.token = "http://"+address.Host, address.Query().Get("token")
	return s
}

type object = map[string]any

// call uses the JSON API, and posts body if there is one.
func (s *server) call(t testing.TB, path string, body object, answer any) {
	t.Helper()
	request := must(http.NewRequest(http.MethodGet, s.base+path, nil))(t)
	if body != nil {
		request = must(http.NewRequest(http.MethodPost, s.base+path, bytes.NewReader(must(json.Marshal(body))(t))))(t)
	}
	request.Header.Set("Authorization", "Bearer "+s.token)
	response := must(http.DefaultClient.Do(request))(t)
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		answer = &object{}
		defer func() { t.Fatalf("%s: %s: %v", path, response.Status, answer) }()
	}
	check(t, json.NewDecoder(response.Body).Decode(answer))
}

type listedJob struct{ ID, Run, State string }

type jobList struct {
	Jobs []listedJob
	Next string
}

func (j listedJob) path() string { return "/jobs/" + j.ID + "?run=" + j.Run }

// run submits a job, and waits for it to end in a state.
func (s *server) run(t testing.TB, request object, state string) (job listedJob) {
	t.Helper()
	s.call(t, "/api/jobs", request, &job)
	eventually(t, "the job has ended", patience, func() bool {
		s.call(t, "/api"+job.path(), nil, &job)
		return job.State != "running"
	})
	if job.State != state {
		t.Fatalf("%v ended as %s, want %s", request, job.State, state)
	}
	return job
}

func eventually(t testing.TB, what string, limit time.Duration, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(limit); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// fill submits jobs that are refused at once, for want of a source.
func (s *server) fill(t testing.TB, count int) {
	t.Helper()
	folder := t.TempDir()
	for i := range count {
		s.call(t, "/api/jobs", object{"source": filepath.Join(folder, "absent"),
			"output": filepath.Join(folder, fmt.Sprintf("filler-%04d", i)), "to": "bf16"}, &object{})
	}
	eventually(t, "every job is listed as failed", patience+time.Duration(count)*time.Second/4, func() bool {
		return len(s.walk(t, "state=failed&size=200")) == count
	})
}

// walk lists every page.
func (s *server) walk(t testing.TB, query string) (jobs []listedJob) {
	t.Helper()
	for next := ""; ; {
		var page jobList
		s.call(t, "/api/jobs?"+query+"&next="+next, nil, &page)
		if jobs, next = append(jobs, page.Jobs...), page.Next; next == "" {
			return jobs
		}
	}
}

// BenchmarkList times one page of the list on a server that holds 1,000 jobs.
func BenchmarkList(b *testing.B) {
	s := serve(b, nil)
	s.fill(b, 1000)
	for _, c := range []struct {
		name, query string
		want        int
	}{{"first page", "", 25}, {"by state", "state=failed", 25}, {"search through all", "q=filler-0000", 1}} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				var page jobList
				if s.call(b, "/api/jobs?"+c.query, nil, &page); len(page.Jobs) != c.want {
					b.Fatalf("got %d jobs, want %d", len(page.Jobs), c.want)
				}
			}
		})
	}
}
