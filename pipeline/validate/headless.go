package validate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/tensor"
)

// NoLogits is why an embedding model has no KL, perplexity or gradient check.
const NoLogits = "the model has no head, and so no logits to compare"

// compareHidden runs a model without a head, and holds its hidden states to the limit that any model's must meet.
func (e *Evaluation) compareHidden(ctx context.Context, dev *tensor.Device, candidate *codec.Model, progress stream.Progress) (job.Finding, error) {
	figures, err := forward.CompareHidden(ctx, dev, e.source, candidate, e.Windows, progress)
	if nonFinite, found := errors.AsType[*forward.NonFiniteError](err); found {
		return job.Finding{Fault: nonFinite.Error(), Device: dev.Name()}, nil
	}
	if err != nil {
		return job.Finding{}, err
	}
	layerErrors, limit := figures.LayerErrors, defaultLimits(candidate).LayerError
	note := fmt.Sprintf("Both models were run, and judged by their hidden states: the last layer's is off by %.3g of its norm, "+
		"and the worst layer's by %.3g (the limit is %g).", layerErrors[len(layerErrors)-1], slices.Max(layerErrors), limit)
	return job.Finding{
		Fault: cmp.Or(layerFault(layerErrors, limit), overflowFault(figures.F16Peak)), Skipped: NoLogits, Device: dev.Name(),
		Notes: slices.Concat(e.Notes, []string{note}, overflowNotes(figures.F16Peak)),
	}, nil
}

// layerFault names the first layer whose hidden state is further from the source's than limit.
func layerFault(layerErrors []float64, limit float64) string {
	layer := slices.IndexFunc(layerErrors, func(e float64) bool { return !(e <= limit) })
	if layer < 0 {
		return ""
	}
	return fmt.Sprintf("the hidden state after layer %d is off by %.3g of its norm, above the limit of %g", layer, layerErrors[layer], limit)
}
