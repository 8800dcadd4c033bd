package ui

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"regexp"
	"strings"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/preview"
	"github.com/requant-project/requant/pipeline/publish"
)

// planResponse is what submitting a request would do.
type planResponse struct {
	Command string       `json:"command,omitempty"`
	Plan    *planSummary `json:"plan,omitempty"`
	// Skipped says why there is no plan for a request that may still be valid.
	Skipped string `json:"skipped,omitempty"`
	// Hub is set if planning has to ask the Hub, and was not told to. A half-typed path should not be sent there.
	Hub      bool       `json:"hub,omitempty"`
	Refusals []*problem `json:"refusals"`
}

type planSummary struct {
	job.Overview
	Device         string               `json:"device,omitempty"`
	ForwardSkipped string               `json:"forward_skipped,omitempty"`
	Dense          []preview.DenseGroup `json:"dense"`
	LeftOut        int                  `json:"left_out"`
}

// anyOutput stands in for an output that has not been chosen yet.
const anyOutput = "OUTPUT"

func (s *server) plan(r *http.Request) (any, error) {
	request, err := readRequest(r)
	if err != nil {
		return nil, err
	}
	response := &planResponse{Refusals: []*problem{}}
	if response.refuse(s.resolve(r.Context(), request)) {
		return response, nil
	}
	locations := request.locations()
	conversion, isConvert := request.Request.(*job.Convert)
	if isConvert && conversion.Output == "" {
		conversion.Output = anyOutput
	}
	if response.refuse(request.Normalize()) {
		return response, nil
	}
	response.Command = request.command()
	if !isConvert {
		response.Skipped = "A validation writes nothing, so it has no plan."
		return response, nil
	}
	for _, l := range locations {
		switch {
		case l.Key() == "output":
			response.refuse(withField(l.Key(), s.checkOutput(r.Context(), *conversion)))
		case s.Cluster && l.onHub():
			response.Skipped = "This server does not contact the Hub. A worker makes the plan when the job starts."
		// A worker also follows links into its Hub cache, which this server may not read.
		case s.Cluster && !s.mayReadTree(r.Context(), *l.name):
			response.Skipped = fmt.Sprintf(
				"There is no plan for %s, as %v. A worker makes the plan when the job starts.", *l.name, errUnreadable)
		case l.Key() == "source" && l.onHub() && r.URL.Query().Get("hub") != "true":
			response.Hub = true
			response.Skipped = *l.name + " is not a folder here, so it is taken for a model on the Hub. " +
				"Planning reads only its headers and tokenizer."
		}
	}
	if response.Skipped == "" {
		response.Plan, err = s.preview(r.Context(), *conversion)
		response.refuse(err)
	}
	return response, nil
}

// refuse adds an error to the refusals, and reports whether there was one.
func (response *planResponse) refuse(err error) bool {
	if err != nil {
		response.Refusals = append(response.Refusals, classify(err))
	}
	return err != nil
}

func (s *server) mayReadTree(ctx context.Context, path string) bool {
	return s.mayRead(path) && s.Opener.Roots.AllowTree(s.Opener.Folder(ctx, path)) == nil
}

func (s *server) checkOutput(ctx context.Context, request job.Convert) error {
	if !s.mayRead(request.Output) {
		return nil
	}
	destination, err := publish.Find(s.Opener.Store, request.Output)
	if err != nil {
		return err
	}
	if !(location{name: &request.Source}).onHub() && s.mayRead(request.Source) {
		if err := destination.KeepApart(s.Opener.Folder(ctx, request.Source)); err != nil {
			return err
		}
	}
	return destination.Check(ctx, request.Overwrite)
}

func (s *server) preview(ctx context.Context, request job.Convert) (*planSummary, error) {
	if err := s.planning.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.planning.Release(1)
	device := job.Device{FlopsPerSecond: math.Inf(1)}
	if s.Device != nil {
		// A device that is not here may be on another worker.
		if here, err := s.Device(request.Device); err == nil {
			device = here
		}
	}
	planned, err := preview.New(ctx, s.Opener, request, device, ignoreProgress)
	if err != nil {
		return nil, withField(s.fieldAtFault(ctx, request, err), err)
	}
	summary := &planSummary{
		Overview: planned.Overview, Device: device.Name, ForwardSkipped: planned.ForwardSkipped,
		Dense: planned.Dense(), LeftOut: len(planned.LeftOut),
	}
	if device.Name == "" {
		summary.Seconds = 0
	}
	return summary, nil
}

func ignoreProgress(int64, int64) {}

var flagName = regexp.MustCompile(`--[a-z][a-z-]*`)

// fieldAtFault picks the field beside which a refusal is shown: the source if it does not open,
// else a file or an option that the refusal names, else the format.
func (s *server) fieldAtFault(ctx context.Context, conversion job.Convert, refusal error) string {
	_, model, err := s.Opener.Peek(ctx, conversion.Source)
	if err != nil {
		return "source"
	}
	model.Close()
	for _, l := range (request{&conversion}).locations() {
		if l.Key() != "source" && l.Key() != "output" && strings.Contains(refusal.Error(), *l.name) {
			return l.Key()
		}
	}
	if flag := flagName.FindString(refusal.Error()); flag != "" {
		return strings.ReplaceAll(flag[2:], "-", "_")
	}
	return "to"
}
