package calibrate

import (
	"context"
	"errors"
	"fmt"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/corpus"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/target"
)

// Preparation completes the plan of a conversion, if that is calibrated.
type Preparation struct {
	Plan   *plan.Plan
	Source *codec.Model
	SeqLen int
	Roots  *storage.Roots
	// Offline leaves a Hub data set where it is, and assumes that it is long enough. The plan is then only for show.
	Offline  bool
	Progress stream.Progress
}

// Prepare puts the calibration tokens in the plan, and adds what calibrating costs to its overview and to checks.
func (p Preparation) Prepare(ctx context.Context, checks *job.Prepared) error {
	planned, encoding := p.Plan.Calibration, p.Plan.Encoding
	if planned == nil {
		return nil
	}
	spec, err := p.Plan.Spec()
	if err != nil {
		return err
	}
	count, length := encoding.CalibrationSamples, p.SeqLen
	if _, onHub := source.OnHub(encoding.Calibration); count > 0 && (!onHub || !p.Offline) {
		if planned.Windows, planned.Notes, err = p.Read(ctx, spec, count); err != nil {
			return err
		}
		count, length = len(planned.Windows), len(planned.Windows[0])
	}
	if note := fewTokensNote(count*length, widestInput(spec)); note != "" {
		planned.Notes = append(planned.Notes, note)
	}
	overview := &p.Plan.Overview
	overview.Notes = append(overview.Notes, planned.Notes...)
	states := statesSize(spec, count, length)
	planned.MaxInFlight = 1
	if encoding.Tune == 0 {
		planned.MaxInFlight = blocksInFlight(states, overview.OutputBytes)
	}
	// Each block in flight has its input on disk, and the deepest also its output. All are gone before assembly.
	onDisk := int64(min(spec.Layers-1, planned.MaxInFlight+1)) * states
	overview.DiskBytes += max(0, onDisk-planned.AssemblyBytes)
	var largest int64
	for _, unit := range p.Plan.Units[planned.FirstUnit:] {
		largest = max(largest, unit.Bytes)
	}
	checks.Flops += flops(spec, count*length, length)
	checks.MemoryBytes = max(checks.MemoryBytes, largest+Memory(spec, count, length))
	if encoding.Tune == 0 {
		return nil
	}
	if count < job.MinTuneSamples {
		return job.Refuse("the calibration data fills only one window of %d tokens, "+
			"and --tune needs a second to hold out: give it more, or lower --seq-len", length)
	}
	overview.DiskBytes += 2*states + largest
	checks.Flops += tuningFlops(spec, count*length, length, encoding.Tune)
	checks.MemoryBytes = max(checks.MemoryBytes, largest+tuningMemory(spec, count, length))
	return nil
}

// blocksInFlight is how many blocks may run at once, so that their hidden states take about as much disk as the output.
func blocksInFlight(statesBytes, outputBytes int64) int {
	const fewest, most, smallestBudget = 2, 16, 1 << 30
	budget := max(outputBytes, smallestBudget)
	return int(min(max(budget/max(statesBytes, 1)-1, fewest), most))
}

// fewTokensNote warns of too little data for the widest layer. It returns "" if there is enough.
func fewTokensNote(tokens, widest int) string {
	enough := max(2*widest, round.MinTokens)
	switch {
	case tokens == 0 || tokens >= enough:
		return ""
	case tokens < round.MinTokens:
		return fmt.Sprintf("%d calibration tokens are too few to use: the weights are rounded without calibration. "+
			"Give it at least %d.", tokens, enough)
	}
	return fmt.Sprintf("%d calibration tokens are too few for layers of %d inputs: the result may be little better "+
		"than rounding without calibration. Give it at least %d.", tokens, widest, enough)
}

// Read returns the first count windows of the calibration data, or all that it has, and notes on any shortfall.
func (p Preparation) Read(ctx context.Context, spec *model.Spec, count int) ([][]int32, []string, error) {
	name := p.Plan.Encoding.Calibration
	if _, onHub := source.OnHub(name); name != "" && !onHub {
		if err := p.Roots.AllowTree(name); err != nil {
			return nil, nil, err
		}
	}
	windows, notes, err := corpus.Calibration(ctx, corpus.Request{
		Name: name, ModelDir: p.Source.Checkpoint.Dir, Vocabulary: spec.Vocabulary,
		Count: count, Length: p.SeqLen, Progress: p.Progress,
	})
	if errors.Is(err, tokenizer.ErrNone) || errors.Is(err, tokenizer.ErrUnsupported) {
		return nil, nil, job.Refuse("cannot tokenize the calibration text for %s: %v. "+
			"Give --calibration a file of input_ids; or %s", p.Plan.Source.Name, err,
			target.UncalibratedAdvice(p.Plan.Encoding))
	}
	if err != nil {
		return nil, nil, source.ExplainMissing(name, err, p.Roots)
	}
	for i, note := range notes {
		notes[i] = "For calibration, " + note + "."
	}
	return windows, notes, spec.CheckTokens(windows...)
}
