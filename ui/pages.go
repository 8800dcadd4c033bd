package ui

import (
	"bytes"
	"cmp"
	"embed"
	"html/template"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/formats/report/htmlreport"
)

//go:embed assets templates
var files embed.FS

func assets() http.Handler {
	routes := http.NewServeMux()
	for name, content := range map[string]string{"report.css": htmlreport.Style, "report.js": htmlreport.Script} {
		routes.HandleFunc("/assets/"+name, func(w http.ResponseWriter, r *http.Request) {
			http.ServeContent(w, r, name, time.Time{}, strings.NewReader(content))
		})
	}
	routes.Handle("/assets/{name}", http.FileServerFS(files))
	return routes
}

var templates = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("").Funcs(template.FuncMap{"key": keyOf}).ParseFS(files, "templates/*.html"))
})

// view is a page: a template, and what it shows.
type view struct {
	Template, Title string
	// Script is the page's own module, if it has one.
	Script string
	Data   any
}

// page answers with HTML.
type page func(*http.Request) (*view, error)

func (p page) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	v, err := p(r)
	if err != nil {
		fail(w, r, err)
		return
	}
	writePage(w, http.StatusOK, v)
}

func writePage(w http.ResponseWriter, status int, v *view) {
	var text bytes.Buffer
	if err := templates().ExecuteTemplate(&text, v.Template+".html", v); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = text.WriteTo(w) // it fails only when the client has gone
}

// nameOf is a job's display name: the last part of its output or candidate.
func nameOf(summary client.Summary) string {
	_, target, _ := summary.Subject()
	return path.Base(cmp.Or(target, summary.ID))
}

// keyOf names one run of a job in an address, and refOfKey reads that.
func keyOf(ref client.Ref) string { return ref.ID + "@" + ref.Run }

func refOfKey(key string) client.Ref {
	if at := strings.LastIndex(key, "@"); at >= 0 {
		return client.Ref{ID: key[:at], Run: key[at+1:]}
	}
	return client.Ref{ID: key}
}

func (s *server) jobsPage(*http.Request) (*view, error) {
	return &view{Template: "jobs", Title: "Jobs", Script: "jobs.js"}, nil
}

func (s *server) newPage(r *http.Request) (*view, error) {
	var values map[string]any
	if key := r.URL.Query().Get("from"); key != "" {
		earlier, err := s.Jobs.Status(r.Context(), refOfKey(key))
		if err != nil {
			return nil, err
		}
		if request, err := parseRequest(earlier.Request); err == nil {
			values = request.nonDefaults()
		}
	}
	data := map[string]any{"Form": newForm(), "Values": values, "Cluster": s.Cluster}
	return &view{Template: "new", Title: "New job", Script: "new.js", Data: data}, nil
}

type jobView struct {
	*client.Snapshot
	Source, Target, To, Command string
	// API and Query make the addresses of the job's endpoints.
	API, Query string
	Report     template.HTML
}

// Took is roughly how long a job that has ended ran.
func (v *jobView) Took() time.Duration {
	return max(v.Ended.Sub(v.Started).Round(time.Second), time.Second)
}

func (s *server) jobPage(r *http.Request) (*view, error) {
	snapshot, err := s.Jobs.Status(r.Context(), refOf(r))
	if err != nil {
		return nil, err
	}
	shown := jobView{
		Snapshot: snapshot, API: "/api/jobs/" + url.PathEscape(snapshot.ID),
		Query: "?run=" + url.QueryEscape(snapshot.Run),
	}
	shown.Source, shown.Target, shown.To = snapshot.Subject()
	if request, err := parseRequest(snapshot.Request); err == nil {
		shown.Command = request.command()
	}
	v := &view{Template: "job", Title: nameOf(snapshot.Summary), Script: "ended.js", Data: &shown}
	if snapshot.State == client.StateRunning {
		v.Script = "job.js"
	}
	if snapshot.Result == nil {
		return v, nil
	}
	result, err := s.result(r.Context(), snapshot)
	if err != nil {
		return nil, err
	}
	shown.Report, err = htmlreport.Body(result)
	return v, err
}

type compareView struct {
	Choices    []client.Summary
	Chosen     [2]string
	Comparison template.HTML
}

func (s *server) comparePage(r *http.Request) (*view, error) {
	recent, err := s.Jobs.Search(r.Context(), client.Filter{}, maxPageSize, nil)
	if err != nil {
		return nil, err
	}
	hasNoVerdict := func(summary client.Summary) bool { return summary.Verdict == nil }
	shown := &compareView{Choices: slices.DeleteFunc(recent.Jobs, hasNoVerdict)}
	var results []htmlreport.Result
	for i, side := range []string{"a", "b"} {
		key := r.URL.Query().Get(side)
		if key == "" {
			continue
		}
		snapshot, err := s.Jobs.Status(r.Context(), refOfKey(key))
		if err != nil {
			return nil, err
		}
		result, err := s.result(r.Context(), snapshot)
		if err != nil {
			return nil, err
		}
		results = append(results, result)
		shown.Chosen[i] = keyOf(snapshot.Ref)
		if !slices.ContainsFunc(shown.Choices, func(choice client.Summary) bool { return choice.Ref == snapshot.Ref }) {
			shown.Choices = append(shown.Choices, snapshot.Summary)
		}
	}
	if len(results) == 2 {
		shown.Comparison, err = htmlreport.Comparison(results[0], results[1])
	}
	return &view{Template: "compare", Title: "Compare", Data: shown}, err
}

// Label adds the format and the time to a job's name, since several jobs may share it.
func (*compareView) Label(summary client.Summary) string {
	_, _, to := summary.Subject()
	return nameOf(summary) + " · " + cmp.Or(to, "validation") + " · " + humanize.Time(summary.Ended)
}
