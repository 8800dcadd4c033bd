package validate

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/corpus"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/validate/gradient"
)

// NoLogits is why an embedding or reward model has no KL or perplexity.
const NoLogits = "the model has no head over the vocabulary, and so no logits to compare"

// Evaluation is a source and the text to run it on.
type Evaluation struct {
	// Skipped says why the source will not be run. If it is set, the other fields mean nothing.
	Skipped string
	Spec    *model.Spec
	Windows [][]int32
	Notes   []string
}

// NewEvaluation prepares the checks that run the model. If there can be none, it refuses the options that need them.
// specOf returns what model.SpecOf does for the source.
func NewEvaluation(
	ctx context.Context, source *codec.Model, specOf func() (*model.Spec, error), checks job.Checks,
) (e Evaluation, err error) {
	if checks.Validate == job.ValidateWeights {
		return Evaluation{Skipped: "--validate weights leaves it out"}, nil
	}
	dir := source.Checkpoint.Dir
	if source.Checkpoint.Config == nil {
		e.Skipped = "there is no config.json"
	} else if e.Spec, err = specOf(); err == nil {
		request := corpus.Request{Name: checks.Text, ModelDir: dir, Count: checks.Samples, Length: checks.SeqLen}
		e.Windows, err = corpus.Windows(ctx, request)
	}
	switch {
	case errors.Is(err, model.ErrUnsupported):
		e.Skipped = err.Error()
	case errors.Is(err, tokenizer.ErrNone), errors.Is(err, tokenizer.ErrUnsupported):
		e.Skipped = strings.TrimPrefix(err.Error(), dir+"/") + " (--text with input_ids needs no tokenizer)"
	case job.IsRefusal(err) && e.Spec == nil:
		return e, fmt.Errorf("%w; --validate weights goes on without running the model", err)
	case err != nil:
		return e, err
	}
	switch {
	case e.Skipped != "" && (checks.MaxKL != nil || checks.Text != ""):
		return e, job.Refuse("--max-kl and --text need a forward pass, but %s", e.Skipped)
	case e.Skipped != "":
		return e, nil
	case e.Spec.Headless && checks.MaxKL != nil:
		return e, job.Refuse("--max-kl cannot apply: %s", NoLogits)
	case len(e.Windows) < checks.Samples || len(e.Windows[0]) < checks.SeqLen:
		e.Notes = []string{fmt.Sprintf("The validation text fills only %d of %d windows, of %d tokens; "+
			"--text takes a longer one.", len(e.Windows), checks.Samples, len(e.Windows[0]))}
	}
	return e, e.Spec.CheckTokens(e.Windows...)
}

// Costs says, before any work is done, whether the model will be run and roughly what that takes.
func (e Evaluation) Costs() job.Prepared {
	if e.Skipped != "" {
		return job.Prepared{ForwardSkipped: e.Skipped}
	}
	spec, length := e.Spec, len(e.Windows[0])
	tokens := len(e.Windows) * length
	blocks := 3 * 2 * spec.HeldElements()
	batch := 4 * int64(max(length, min(tokens, 4096))) * spec.ActivationElements()
	// The gradient check holds the head and three copies of its logits.
	head := int64(spec.Vocabulary) * int64(2*spec.Hidden+3*4*gradient.MaxTokens)
	return job.Prepared{
		// Two models run, and the gradient check costs about half as much again.
		Flops:       2 * 1.5 * float64(tokens) * spec.FlopsPerToken(length),
		MemoryBytes: blocks + batch + head,
		TempBytes:   gradient.TempBytes(spec, length),
	}
}
