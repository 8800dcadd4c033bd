package validate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/tensor"
)

// NoLogits is why an embedding or reward model has no KL or perplexity.
const NoLogits = "the model has no head over the vocabulary, and so no logits to compare"

// compareHidden runs a model without a head. Its finding has both figures and the reason that it has no KL.
func (e *Evaluation) compareHidden(
	ctx context.Context, dev *tensor.Device, candidate *codec.Model, progress stream.Progress,
) (job.Finding, error) {
	figures, err := forward.CompareHidden(ctx, dev, e.source, candidate, e.Windows, progress)
	if nonFinite, found := errors.AsType[*forward.NonFiniteError](err); found {
		return job.Finding{Fault: nonFinite.Error(), Device: dev.Name()}, nil
	}
	if err != nil {
		return job.Finding{}, err
	}
	finding, err := Figures(figures)
	finding.Skipped, finding.Device = NoLogits, dev.Name()
	finding.Notes = slices.Concat(e.Notes, overflowNotes(figures.F16Peak))
	return finding, err
}

// judgeHidden adds to a report the figures of compareHidden, their limit and their faults.
func judgeHidden(r *report.Report, finding job.Finding) error {
	if err := json.Unmarshal(finding.Figures, &r.HiddenStates); err != nil {
		return err
	}
	// KL grows as the square of this error. The factor makes both limits stop a language model at about the same damage.
	r.Limits.OutputError = math.Round(70*math.Sqrt(r.Limits.KL)) / 100
	states := r.HiddenStates
	if states.OutputError > r.Limits.OutputError {
		r.Failures = append(r.Failures, fmt.Sprintf("the final hidden states are off by %.3g of their spread, "+
			"above the limit of %g", states.OutputError, r.Limits.OutputError))
	}
	for _, fault := range []string{layerFault(states.LayerErrors, r.Limits.LayerError), overflowFault(states.F16Peak)} {
		if fault != "" {
			r.Failures = append(r.Failures, fault)
		}
	}
	return nil
}

// layerFault names the first layer whose hidden state is further from the source's than limit.
func layerFault(layerErrors []float64, limit float64) string {
	layer := slices.IndexFunc(layerErrors, func(e float64) bool { return !(e <= limit) })
	if layer < 0 {
		return ""
	}
	return fmt.Sprintf("the hidden state after layer %d is off by %.3g of its norm, above the limit of %g", layer, layerErrors[layer], limit)
}
