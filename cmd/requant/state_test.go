package main

import (
	"compress/gzip"
	"database/sql"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/worker/local"
)

// These tests open what `requant serve` has stored. testdata/record-databases.sh says how the fixtures were made.
const (
	releasedDatabase = "serve.db.gz"
	olderDatabase    = "serve-0.3.db.gz"
)

func gunzip(t testing.TB, fixture string) []byte {
	compressed := strings.NewReader(readFile(t, filepath.Join("testdata", fixture)))
	return must(io.ReadAll(must(gzip.NewReader(compressed))(t)))(t)
}

// restore makes a fixture the sandbox's database, and returns its path. The folder's name is awkward in a URI.
func (s *sandbox) restore(fixture string) string {
	s.env["REQUANT_HOME"], s.env["REQUANT_TOKEN"] = s.path("odd #name?%41"), "a-token-for-the-tests"
	path := local.Home(filepath.Join(s.env["REQUANT_HOME"], "server-v1")).Database()
	writeFile(s.t, path, string(gunzip(s.t, fixture)))
	return path
}

func openDatabase(t testing.TB, path string) *sql.DB {
	return must(sql.Open("sqlite", "file:"+(&url.URL{Path: path}).EscapedPath()))(t)
}

// api returns the address of an endpoint of a server that was started after restore.
func (s *sandbox) api(server *process, path, run string) string {
	address := must(url.Parse(decode[struct{ URL string }](server).URL))(s.t)
	address.Path, address.RawQuery = path, url.Values{"token": {s.env["REQUANT_TOKEN"]}, "run": {run}}.Encode()
	return address.String()
}

// keysOf drops the keys of got that want lacks, at any depth, since a later build may print more.
func keysOf(want, got any) any {
	switch want := want.(type) {
	case map[string]any:
		if object, isObject := got.(map[string]any); isObject {
			kept := map[string]any{}
			for key := range want {
				kept[key] = keysOf(want[key], object[key])
			}
			return kept
		}
	case []any:
		if list, isList := got.([]any); isList && len(list) == len(want) {
			for i := range list {
				list[i] = keysOf(want[i], list[i])
			}
		}
	}
	return got
}

// showsRecordedJobs checks that a server says of each job what the build that ran it did.
func (s *sandbox) showsRecordedJobs(server *process) {
	s.t.Helper()
	same := func(what string, want, got any) {
		s.t.Helper()
		if difference := cmp.Diff(want, keysOf(want, got)); difference != "" {
			s.t.Errorf("%s differs:\n%s", what, difference)
		}
	}
	var recorded struct {
		Jobs     []any
		Statuses []map[string]any
	}
	check(s.t, json.Unmarshal(gunzip(s.t, "serve.json.gz"), &recorded))
	if len(recorded.Jobs) != 6 || len(recorded.Statuses) != 5 {
		s.t.Fatalf("the fixture has %d jobs with %d ids", len(recorded.Jobs), len(recorded.Statuses))
	}
	same("the list", recorded.Jobs, decode[any](s.run(0, "jobs", "--json")))
	for _, want := range recorded.Statuses {
		id, run := want["id"].(string), want["run"].(string)
		same(id, want, decode[any](s.run(0, "status", id, "--json")))
		if result, hasResult := want["result"].(map[string]any); hasResult {
			s.run(0, "status", id).says("Weights")
			var report any
			_, body := get(s.t, s.api(server, "/api/jobs/"+id+"/report", run))
			check(s.t, json.Unmarshal([]byte(body), &report))
			same("the report of "+id, result["report"], report)
		}
	}
}

// countDeletionTimers counts the server's timers that are due months after the latest job's start, as only those are.
func countDeletionTimers(t testing.TB, path string) (count int) {
	database := openDatabase(t, path)
	defer database.Close()
	check(t, database.QueryRow(`
		SELECT count(*) FROM timer_tasks
		WHERE julianday(visibility_timestamp) > (SELECT max(julianday(start_time)) + 100 FROM executions_visibility)`).Scan(&count))
	return count
}

func TestServeOpensStoredJobsAndKeepsThem(t *testing.T) {
	t.Parallel()
	for _, fixture := range []string{releasedDatabase, olderDatabase} {
		t.Run(fixture, func(t *testing.T) {
			s := newSandbox(t)
			path := s.restore(fixture)
			if count := countDeletionTimers(t, path); count != 6 {
				t.Fatalf("%d of the recorded jobs are due to be deleted after a year", count)
			}
			server := s.serve()
			s.showsRecordedJobs(server)
			stopAndCount := func(after string) {
				server.signal(syscall.SIGTERM).exits(0)
				if count := countDeletionTimers(t, path); count != 0 {
					t.Errorf("after %s, %d jobs are due to be deleted", after, count)
				}
			}
			stopAndCount("the first start")
			server = s.serve()
			// The id is that of a recorded job, so the server has to read that job's row.
			id := must(listJobs(t.Context(), client.New(s.connect()), 1))(t)[0].ID
			s.submitRaw(s.connect(), id,
				map[string]any{"source": sample, "output": s.path("out"), "to": "half", "validate": "weights"})
			s.run(0, "status", id, "--wait")
			stopAndCount("a new job")
			absent(t, path+".new", path+".old")
		})
	}
}

func TestMigrationSurvivesKills(t *testing.T) {
	s := newSandbox(t)
	path := s.restore(olderDatabase)
	for _, stage := range []string{".old", ".old-journal", ".new", ".new-journal"} {
		// What the last kill left must not pass for this stage.
		left, _ := os.Stat(path + stage)
		server := s.start("serve", "--listen", "127.0.0.1:0")
		server.until("reach "+stage, func() bool {
			now, err := os.Stat(path + stage)
			return err == nil && (left == nil || now.ModTime().After(left.ModTime())) || server.stdout.String() != ""
		})
		server.kill()
	}
	s.showsRecordedJobs(s.serve())
}

func TestServeLeavesANewerDatabaseAlone(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]string{
		"later version":  "PRAGMA user_version = 1000",
		"unknown column": "ALTER TABLE executions_visibility ADD COLUMN from_the_future TEXT",
		"unknown table":  "CREATE TABLE from_the_future (id INT)",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			path := s.restore(releasedDatabase)
			database := openDatabase(t, path)
			must(database.Exec(change))(t)
			check(t, database.Close())
			before := readFile(t, path)
			s.run(exitFailed, "serve", "--listen", "127.0.0.1:0").says(path, "a newer requant")
			if readFile(t, path) != before {
				t.Error("the refused database was changed")
			}
			absent(t, path+".new", path+".old")
		})
	}
}

func TestServeKeepsJobsAndItsPortAfterAKill(t *testing.T) {
	s := newSandbox(t)
	s.env["REQUANT_HOME"] = s.path("odd #name?%41")
	server := s.serve()
	address, id := s.env["TEMPORAL_ADDRESS"], s.submit(conversion(sample, "out", "nf4")...)
	delete(s.env, "TEMPORAL_ADDRESS") // commands find the server by themselves
	s.run(0, "status", id, "--wait")
	s.run(exitFailed, "serve", "--listen", "127.0.0.1:0").says("already running")
	server.kill()
	s.run(exitFailed, "jobs").says("needs a server")
	server = s.serve()
	if snapshot := decode[client.Snapshot](s.run(0, "status", id, "--json")); snapshot.State != client.StatePassed {
		t.Errorf("the job is %s", snapshot.State)
	}
	if s.env["TEMPORAL_ADDRESS"] != address {
		t.Errorf("the server moved from %s to %s", address, s.env["TEMPORAL_ADDRESS"])
	}
	server.signal(syscall.SIGINT).exits(0)
}

func TestDeleteRemovesOnlyTheRecord(t *testing.T) {
	s := newSandbox(t)
	s.restore(releasedDatabase)
	hub := s.heldHub()
	server := s.serve()
	jobs := client.New(s.connect())
	listed := func(prefix string) []client.Summary {
		all := must(listJobs(t.Context(), jobs, 10))(t)
		return slices.DeleteFunc(all, func(summary client.Summary) bool { return !strings.HasPrefix(summary.ID, prefix) })
	}
	gone := func(prefix string, left int) {
		t.Helper()
		server.until("delete "+prefix, func() bool { return len(listed(prefix)) == left })
	}

	twins := listed("convert-passed")
	response := must(http.Post(s.api(server, "/api/jobs/"+twins[0].ID+"/delete", twins[0].Run), "application/json", nil))(t)
	if response.Body.Close(); response.StatusCode != http.StatusOK {
		t.Fatalf("the API answers %s", response.Status)
	}
	gone("convert-passed", 1)
	if left := decode[client.Snapshot](s.run(0, "status", twins[0].ID, "--json")); left.Run != twins[1].Run {
		t.Errorf("the id names %v, and not the earlier job %v", left.Ref, twins[1].Ref)
	}

	id := s.submit(conversion(hubModel, "out", "nf4")...)
	hub.holds(server)
	s.refuses([]string{"delete", id}, "is running")
	hub.release()
	s.run(0, "status", id, "--wait")
	s.refuses(conversion(sample, "out", "bf16"), "not empty")
	before := digests(t, s.path("out"))
	s.run(0, "delete", id).says("Deleted 2 jobs")
	gone(id, 0)
	s.refuses([]string{"status", id}, "no such job")
	s.refuses([]string{"delete", `it's \ not there`}, "no such job")
	if others := listed(""); len(others) != 5 || !cmp.Equal(before, digests(t, s.path("out"))) {
		t.Errorf("the output changed, or other jobs are gone: %v", others)
	}
}
