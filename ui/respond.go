package ui

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
)

// problem is an error with an HTTP status.
type problem struct {
	status  int
	Message string `json:"error"`
	// Field is the key of the request that is at fault, if one is.
	Field string `json:"field,omitempty"`
}

func (p *problem) Error() string { return p.Message }

func newProblem(status int, message string) *problem {
	return &problem{status: status, Message: message}
}

// withField attaches a field of the request to an error, unless the error names its own.
func withField(field string, err error) error {
	if err == nil || errors.As(err, new(*job.UsageError)) {
		return err
	}
	return &problem{status: http.StatusUnprocessableEntity, Message: err.Error(), Field: field}
}

func classify(err error) *problem {
	if known, found := errors.AsType[*problem](err); found {
		return known
	}
	p := &problem{status: http.StatusBadGateway, Message: err.Error()}
	usage, isUsage := errors.AsType[*job.UsageError](err)
	switch {
	case isUsage:
		p.status, p.Field = http.StatusBadRequest, strings.ReplaceAll(usage.Flag, "-", "_")
	case errors.Is(err, client.ErrNotFound):
		p.status = http.StatusNotFound
	case errors.As(err, new(*client.Failure)):
		p.status = http.StatusConflict
	case errors.As(err, new(*http.MaxBytesError)):
		p.status = http.StatusRequestEntityTooLarge
		p.Message = fmt.Sprintf("the request is larger than %d bytes", maxRequestBytes)
	}
	return p
}

func isAPI(r *http.Request) bool { return strings.HasPrefix(r.URL.Path, "/api/") }

func fail(w http.ResponseWriter, r *http.Request, err error) {
	p := classify(err)
	if isAPI(r) {
		writeJSON(w, p.status, p)
		return
	}
	writePage(w, p.status, &view{Template: "problem", Title: http.StatusText(p.status), Data: p})
}

// endpoint answers with JSON.
type endpoint func(*http.Request) (any, error)

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	document, err := e(r)
	if err != nil {
		fail(w, r, err)
		return
	}
	writeJSON(w, http.StatusOK, document)
}

func writeJSON(w http.ResponseWriter, status int, document any) {
	data, err := json.Marshal(document)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(append(data, '\n')) // it fails only when the client has gone
}
