package validate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/corpus"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/pipeline/validate/gradient"
	"github.com/requant-project/requant/tensor"
)

// Evaluation is a source that requant can run, and the text to run it on.
type Evaluation struct {
	Spec    *model.Spec
	Windows [][]int32
	Notes   []string
	source  *codec.Model
	checks  job.Checks
}

// NewEvaluation prepares the checks that run the model. If there can be none it says why instead,
// and refuses options that only they would have honoured.
func NewEvaluation(ctx context.Context, source *codec.Model, checks job.Checks) (eval *Evaluation, skipped string, err error) {
	if checks.Validate == job.ValidateWeights {
		return nil, "--validate weights leaves it out", nil
	}
	eval = &Evaluation{source: source, checks: checks}
	if eval.Spec, skipped, err = runnable(source); skipped == "" && err == nil {
		eval.Windows, skipped, err = eval.tokenize(ctx, source)
	}
	switch {
	case err != nil:
		return nil, "", err
	case skipped != "" && (checks.MaxKL != nil || checks.Text != ""):
		return nil, "", job.Refuse("--max-kl and --text need a forward pass, but %s", skipped)
	case skipped != "":
		return nil, skipped, nil
	case eval.Spec.Headless && checks.MaxKL != nil:
		return nil, "", job.Refuse("--max-kl cannot apply: %s", NoLogits)
	}
	if len(eval.Windows) < checks.Samples || len(eval.Windows[0]) < checks.SeqLen {
		eval.Notes = append(eval.Notes, fmt.Sprintf("The validation text fills only %d of %d windows, of %d tokens; --text takes a longer one.",
			len(eval.Windows), checks.Samples, len(eval.Windows[0])))
	}
	if err := eval.Spec.CheckTokens(eval.Windows...); err != nil {
		return nil, "", err
	}
	return eval, "", nil
}

// runnable returns the spec of a model that the forward pass can run, or the reason that it cannot.
func runnable(m *codec.Model) (spec *model.Spec, reason string, err error) {
	if m.Checkpoint.Config == nil {
		return nil, "there is no config.json", nil
	}
	spec, err = model.SpecOf(m)
	switch {
	case errors.Is(err, model.ErrUnsupported):
		return nil, err.Error(), nil
	case job.IsRefusal(err):
		return nil, "", fmt.Errorf("%w; --validate weights goes on without running the model", err)
	}
	return spec, "", err
}

func (e *Evaluation) tokenize(ctx context.Context, m *codec.Model) (windows [][]int32, reason string, err error) {
	windows, err = corpus.Windows(ctx, corpus.Request{Name: e.checks.Text, ModelDir: m.Checkpoint.Dir, Count: e.checks.Samples, Length: e.checks.SeqLen})
	if errors.Is(err, tokenizer.ErrNone) || errors.Is(err, tokenizer.ErrUnsupported) {
		return nil, strings.TrimPrefix(err.Error(), m.Checkpoint.Dir+"/") + " (--text with input_ids needs no tokenizer)", nil
	}
	return windows, "", err
}

// Prepare says, before any work is done, which checks will run on a source and what they cost.
func Prepare(ctx context.Context, source *codec.Model, checks job.Checks) (job.Prepared, error) {
	eval, skipped, err := NewEvaluation(ctx, source, checks)
	if eval == nil {
		return job.Prepared{ForwardSkipped: skipped}, err
	}
	tempBytes := gradient.TempBytes(eval.Spec, len(eval.Windows[0]))
	return job.Prepared{Flops: eval.flops(), MemoryBytes: eval.memory(), TempBytes: tempBytes}, nil
}

// flops is roughly the arithmetic of the forward pass and the gradient check, which costs about half as much again.
func (e *Evaluation) flops() float64 {
	length := len(e.Windows[0])
	return 2 * 1.5 * float64(len(e.Windows)*length) * e.Spec.FlopsPerToken(length)
}

// memory is roughly the bytes that the checks hold: a few blocks, a batch of activations, and the
// gradient check's head with three copies of its logits.
func (e *Evaluation) memory() int64 {
	c := e.Spec
	tokens := int64(max(len(e.Windows[0]), min(len(e.Windows)*len(e.Windows[0]), 4096)))
	return 3*2*c.HeldElements() + 4*tokens*c.ActivationElements() + int64(c.Vocabulary)*int64(2*c.Hidden+3*4*gradient.MaxTokens)
}

// Forward runs source and candidate side by side.
func (e *Evaluation) Forward(ctx context.Context, dev *tensor.Device, candidate *codec.Model, progress stream.Progress) (job.Finding, error) {
	if fault, err := e.unfit(candidate); fault != "" || err != nil {
		return job.Finding{Fault: fault}, err
	}
	dev.SetPrecision(tensor.Fast)
	if e.Spec.Headless {
		return e.compareHidden(ctx, dev, candidate, progress)
	}
	figures, err := forward.Compare(ctx, dev, e.source, candidate, e.Windows, progress)
	if nonFinite, found := errors.AsType[*forward.NonFiniteError](err); found {
		return job.Finding{Fault: nonFinite.Error(), Device: dev.Name()}, nil
	}
	if err != nil {
		return job.Finding{}, err
	}
	finding, err := Figures(figures)
	finding.Device, finding.Notes = dev.Name(), slices.Concat(e.Notes, overflowNotes(figures.F16Peak))
	// Guessing gives a perplexity of about the vocabulary's size.
	if figures.PerplexitySource > float64(e.Spec.Vocabulary)/2 {
		finding.Notes = append(finding.Notes, fmt.Sprintf("The source's own perplexity, %.0f, is near chance for %d tokens. Unless its weights are random, "+
			"it is damaged or was misread, and agreeing with it proves little.", figures.PerplexitySource, e.Spec.Vocabulary))
	}
	return finding, err
}

// unfit says why a candidate cannot stand in for the source, whatever its weights.
func (e *Evaluation) unfit(candidate *codec.Model) (string, error) {
	spec, reason, err := runnable(candidate)
	if job.IsRefusal(err) {
		reason, err = strings.ReplaceAll(errors.Unwrap(err).Error(), candidate.Checkpoint.Dir+"/", ""), nil
	}
	if spec != nil && spec.Headless && !e.Spec.Headless {
		reason = "it has no " + e.Spec.HeadName
	}
	if reason != "" || err != nil {
		return "the candidate cannot be run: " + reason, err
	}
	return "", nil
}

// gradientSeed fixes the check's random direction, so that a verdict can be reproduced.
const gradientSeed = 1

// Gradient checks that the candidate can be trained through.
func (e *Evaluation) Gradient(ctx context.Context, dev *tensor.Device, candidate *codec.Model, progress stream.Progress) (job.Finding, error) {
	dev.SetPrecision(tensor.Fast)
	figures, err := gradient.Check(ctx, dev, e.source, candidate, e.Windows[0], gradientSeed, progress)
	if err != nil {
		return job.Finding{}, err
	}
	return Figures(figures)
}
