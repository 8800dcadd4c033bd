package ui

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/report/htmlreport/sample"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/storage"
)

const token = "the-token"

// oneJob is a Temporal that holds a job called "one", and notes what is asked of it.
type oneJob struct {
	Jobs
	snapshot client.Snapshot
	actions  []string
}

func (o *oneJob) Status(_ context.Context, ref client.Ref) (*client.Snapshot, error) {
	if ref.ID != "one" {
		return nil, client.ErrNotFound
	}
	return &o.snapshot, nil
}

func (o *oneJob) Submit(_ context.Context, request job.Request) (client.Ref, bool, error) {
	o.actions = append(o.actions, "convert "+request.(*job.Convert).Source)
	return client.Ref{ID: "one"}, false, nil
}

func (o *oneJob) Cancel(context.Context, string) error {
	o.actions = append(o.actions, "cancel")
	return nil
}

func newUI(t testing.TB, jobs *oneJob, cluster bool, allow ...string) http.Handler {
	options := Options{Jobs: jobs, Token: token, Cluster: cluster, Hosts: []string{"box.test"},
		Opener: source.Opener{Store: storage.Disk{}}}
	if len(allow) > 0 {
		options.Opener.Roots = must(storage.NewRoots(allow...))(t)
	}
	return New(options)
}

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

// send makes a request with the token, and then the given headers. It posts the body if there is one.
func send(handler http.Handler, path, body string, headers ...string) *httptest.ResponseRecorder {
	request := httptest.NewRequest(http.MethodGet, "http://127.0.0.1:8642"+path, strings.NewReader(body))
	if body != "" {
		request.Method = http.MethodPost
	}
	request.Header.Set("Authorization", "Bearer "+token)
	for pair := range slices.Chunk(headers, 2) {
		if request.Header.Set(pair[0], pair[1]); pair[0] == "Host" {
			request.Host = pair[1]
		}
	}
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, request)
	return response
}

func expect(t testing.TB, response *httptest.ResponseRecorder, status int, text string) {
	t.Helper()
	if response.Code != status || !strings.Contains(response.Body.String(), text) {
		t.Errorf("got %d %.600s, want %d and %q", response.Code, response.Body, status, text)
	}
}

func TestGuard(t *testing.T) {
	const body = `{"source": "/a", "output": "/b", "to": "nf4"}`
	for name, c := range map[string]struct {
		headers []string
		body    string
		status  int
	}{
		"the token":       {nil, body, 200},
		"its own page":    {[]string{"Origin", "http://127.0.0.1:8642", "Sec-Fetch-Site", "same-origin"}, body, 200},
		"localhost":       {[]string{"Host", "localhost:9000"}, body, 200},
		"an allowed host": {[]string{"Host", "Box.test"}, body, 200},
		"no token":        {[]string{"Authorization", ""}, body, 401},
		"a wrong token":   {[]string{"Authorization", "Bearer the-toke"}, body, 401},
		"a foreign host":  {[]string{"Host", "localhost.other.test:8642"}, body, 403},
		"another origin":  {[]string{"Origin", "http://other.test"}, body, 403},
		"another port":    {[]string{"Origin", "http://127.0.0.1:3000", "Sec-Fetch-Site", "same-site"}, body, 403},
		"too large":       {nil, body + strings.Repeat(" ", maxRequestBytes), 413},
		"not JSON":        {nil, "source=a", 400},
		"an unknown key":  {nil, `{"sauce": "/a"}`, 400},
	} {
		jobs := &oneJob{}
		response := send(newUI(t, jobs, false), "/api/jobs", c.body, c.headers...)
		if response.Code != c.status || (len(jobs.actions) == 1) != (c.status == 200) {
			t.Errorf("%s: got %d %s and did %q, want %d", name, response.Code, response.Body, jobs.actions, c.status)
		}
	}
}

func TestSignIn(t *testing.T) {
	handler := newUI(t, &oneJob{}, false)
	expect(t, send(handler, "/new?token=wrong", "", "Authorization", ""), 401, "needs the token")
	response := send(handler, "//other.test/?q=1&token="+token, "", "Authorization", "")
	cookie := must(http.ParseSetCookie(response.Header().Get("Set-Cookie")))(t)
	if location := response.Header().Get("Location"); location != "/other.test/?q=1" || !cookie.HttpOnly {
		t.Errorf("sent to %s with %v", location, cookie)
	}
	response = send(handler, "/new", "", "Authorization", "", "Cookie", cookie.Name+"="+cookie.Value)
	expect(t, response, 200, "Start job")
	if !strings.Contains(response.Header().Get("Content-Security-Policy"), "default-src 'none'") {
		t.Error("the page has no policy")
	}
}

func TestCancelOnlyARunningJob(t *testing.T) {
	for _, c := range []struct {
		state  client.State
		status int
	}{{client.StateRunning, 200}, {client.StatePassed, 409}} {
		jobs := &oneJob{snapshot: client.Snapshot{Summary: client.Summary{State: c.state}}}
		if response := send(newUI(t, jobs, false), "/api/jobs/one/cancel", "{}"); response.Code != c.status ||
			(len(jobs.actions) == 1) != (c.status == 200) {
			t.Errorf("%+v: got %d and did %q", c, response.Code, jobs.actions)
		}
	}
}

func TestPlanKeepsToItsRoots(t *testing.T) {
	model := must(filepath.Abs("../testdata/tiny-llama-fp8"))(t)
	elsewhere := t.TempDir()
	check(t, os.Symlink(model, filepath.Join(elsewhere, "link")))
	for _, c := range []struct {
		cluster            bool
		allow              []string
		source, more, want string
	}{
		{false, nil, model, "", `"tensors_converted":28`},
		{false, nil, "some/model", "", `"hub":true`},
		{false, nil, model, `, "text": "/absent.txt"`, `"field":"text"`},
		{false, nil, model, `, "seq-len": 1`, `"field":"seq_len"`},
		{false, nil, model, fmt.Sprintf(`, "output": %q`, elsewhere), `"field":"output"`},
		{false, []string{elsewhere}, model, "", `(--allow)","field":"source"`},
		{false, []string{elsewhere}, filepath.Join(elsewhere, "link"), "", `(--allow)","field":"source"`},
		{true, nil, model, fmt.Sprintf(`, "output": %q`, elsewhere), `job starts.","refusals":[]`},
		{true, nil, "some/model", "", "does not contact"},
		{true, nil, "model", "", "relative path"},
		{true, []string{elsewhere}, filepath.Join(elsewhere, "link"), "", "There is no plan"},
		{true, []string{model}, model, `, "text": "/absent.txt"`, "There is no plan for /absent.txt"},
		{true, []string{model}, model, "", `"tensors_converted":28`},
	} {
		body := fmt.Sprintf(`{"source": %q, "to": "nf4"%s}`, c.source, c.more)
		expect(t, send(newUI(t, &oneJob{}, c.cluster, c.allow...), "/api/plan", body), 200, c.want)
	}
}

// finishedJob saves a result in a folder, and returns a Temporal that knows of it.
func finishedJob(t testing.TB, folder string, verdict *report.Report, tensors []report.Tensor) *oneJob {
	saved := must(verdict.Marshal())(t)
	check(t, os.WriteFile(filepath.Join(folder, report.FileName), saved, 0o644))
	check(t, os.WriteFile(filepath.Join(folder, report.TableName), must(report.MarshalTable(tensors))(t), 0o644))
	return &oneJob{snapshot: client.Snapshot{
		Summary: client.Summary{Kind: job.WorkflowConvert, State: client.StatePassed},
		Result:  &job.Result{Report: saved, Output: folder, ReportPath: filepath.Join(folder, report.FileName)},
	}}
}

func BenchmarkResultOfNinetyThousandTensors(b *testing.B) {
	verdict, tensors := sample.Result(118, 256)
	handler := newUI(b, finishedJob(b, b.TempDir(), verdict, tensors), false)
	for name, path := range map[string]string{"page": "/jobs/one", "table": "/api/jobs/one/tensors"} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				expect(b, send(handler, path, ""), 200, tensors[3].Name)
			}
		})
	}
}

func TestErrorsThatAreNotFiniteAreNull(t *testing.T) {
	verdict, tensors := sample.Result(2, 0)
	tensors[3].RelativeError, tensors[3].MaxError = math.NaN(), math.Inf(1)
	handler := newUI(t, finishedJob(t, t.TempDir(), verdict, tensors), false)
	expect(t, send(handler, "/api/jobs/one/tensors", ""), 200, `"relative_error":null,"max_error":null`)
}

func TestTensorsBelongToTheRun(t *testing.T) {
	folder := t.TempDir()
	verdict, tensors := sample.Result(2, 0)
	jobs := finishedJob(t, folder, verdict, tensors)
	save := func(name string, data []byte) { check(t, os.WriteFile(filepath.Join(folder, name), data, 0o644)) }
	missing := func(handler http.Handler, why string) {
		t.Helper()
		expect(t, send(handler, "/api/jobs/one/tensors", ""), 404, why)
		expect(t, send(handler, "/jobs/one", ""), 200, why)
		expect(t, send(handler, "/api/jobs/one/report", ""), 200, `"kl_mean":0.04`)
	}
	handler := newUI(t, jobs, false)
	expect(t, send(handler, "/api/jobs/one/tensors", ""), 200, tensors[3].Name)
	expect(t, send(newUI(t, jobs, true, folder), "/jobs/one", ""), 200, tensors[3].Name)
	missing(newUI(t, jobs, true), "--allow")
	missing(newUI(t, jobs, false, t.TempDir()), "--allow")
	save(report.TableName, []byte("not Parquet at all"))
	missing(handler, "tensor table")
	verdict.Run = "later"
	save(report.FileName, must(verdict.Marshal())(t))
	missing(handler, "another run")
	check(t, os.RemoveAll(folder))
	missing(handler, "moved or deleted")
}

func TestCommand(t *testing.T) {
	for body, want := range map[string]string{
		`{"source": "a/b", "output": "/my out", "to": "nf4", "samples": 8}`: `requant convert a/b '/my out' --to nf4`,
		`{"source": "/a", "output": "/b", "to": "nf4", "calibrated": true}`: `requant convert /a /b --to nf4 --calibrated`,
		`{"source": "/a", "candidate": "/b", "max_kl": 0}`:                  `requant validate /a /b --max-kl 0`,
		`{"source": "/a", "output": "/$b", "to": "nf4", "double_quant": false, "skip": ["*.x", "y"], "max_shard_size": "5GB", "overwrite": true}`: `requant convert /a /\$b --to nf4 ` +
			`--double-quant=false --skip \*.x --skip y --max-shard-size 5000000000 --overwrite`,
	} {
		request := must(parseRequest([]byte(body)))(t)
		check(t, request.Normalize())
		if got := request.command(); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

// Run again would silently drop an option that the form lacks.
func TestFormHasEveryOption(t *testing.T) {
	var page strings.Builder
	check(t, templates().ExecuteTemplate(&page, "new.html", &view{Data: map[string]any{"Form": newForm()}}))
	for _, option := range new(job.Convert).Options() {
		if !strings.Contains(page.String(), fmt.Sprintf(`data-key=%q`, option.Key())) {
			t.Errorf("the form has no field for %s", option.Key())
		}
	}
	for _, target := range job.Targets {
		if !strings.Contains(page.String(), fmt.Sprintf(`name="to" value=%q`, target)) {
			t.Errorf("the form has no format %s", target)
		}
	}
}
