package validate

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/target/loading"
)

// isCalibrated reports whether a candidate's weights may be more than rounded: it has new codes of a format that is always calibrated,
// or most of its quantized weights are outside their format's bound. A few outside it are damage.
func isCalibrated(pairs []Pair, verdicts []verdict) bool {
	packed, outside := 0, 0
	for i, pair := range pairs {
		if pair.Candidate.Traits().Unbounded && !pair.isRepacked() {
			return true
		}
		if pair.Candidate.IsPacked() {
			packed++
			if verdicts[i].fault != "" {
				outside++
			}
		}
	}
	return 2*outside > packed
}

// calibratedCheck judges the weights of a calibrated candidate again, allowing for folded scales, clipping and error feedback.
type calibratedCheck struct {
	pairs    []Pair
	verdicts []verdict
	index    map[string]int
	mappings map[string]model.Mapping
	// producer holds the index of what produces each weight's input, or -1.
	producer   []int
	isProducer []bool
	gains      []gains
	heads      int
	normOffset float64
	// noFolds says that the candidate's format rules folded scales out.
	noFolds    bool
	tunedNorms atomic.Int64
}

// retry revises the verdicts, and returns notes on what it did.
func retry(ctx context.Context, source *codec.Model, pairs []Pair, verdicts []verdict, progress stream.Progress) ([]string, error) {
	r := newCalibratedCheck(source, pairs, verdicts)
	// A weight waits for the gains of its producer: norms go first, then what reads them, then what reads that.
	const depths = 3
	for depth := range depths {
		var due []int
		for i := range pairs {
			if r.depth(i) == depth && pairs[i].mismatch() == "" && pairs[i].Source.IsFloat() && pairs[i].Source.Elements() > 0 {
				due = append(due, i)
			}
		}
		err := stream.Each(ctx, len(due), func(n int, _ *stream.Scratch) error {
			progress.Part(depth, depths)(int64(n), int64(len(due)))
			return r.judge(ctx, due[n])
		})
		if err != nil {
			return nil, err
		}
	}
	byOutputs, err := r.judgeByOutputs(ctx, source)
	return r.notes(byOutputs), err
}

func newCalibratedCheck(source *codec.Model, pairs []Pair, verdicts []verdict) *calibratedCheck {
	r := &calibratedCheck{pairs: pairs, verdicts: verdicts, index: map[string]int{}, isProducer: make([]bool, len(pairs)), gains: make([]gains, len(pairs))}
	// Without this key, a fold that needs it is not recognized, and fails.
	_, _ = source.TextConfig().Get("num_attention_heads", &r.heads)
	// The candidate cannot settle the offset, since a tool that folds with the wrong one breaks the model.
	r.normOffset = loading.NormOffset(source)
	r.mappings = knownMappings(source)
	for i, pair := range pairs {
		r.index[pair.Source.Name] = i
		r.noFolds = r.noFolds || pair.Candidate.Traits().NoFolds
	}
	for _, pair := range pairs {
		producer, found := r.index[producerOf(source, pair.Source, r.mappings[pair.Source.Name])]
		if found {
			r.isProducer[producer] = true
		} else {
			producer = -1
		}
		r.producer = append(r.producer, producer)
	}
	return r
}

// owner returns the index of the producer that a bias belongs to, or -1.
func (r *calibratedCheck) owner(i int) int {
	if module, isBias := strings.CutSuffix(r.pairs[i].Source.Name, ".bias"); isBias {
		if owner, found := r.index[module+".weight"]; found && r.isProducer[owner] {
			return owner
		}
	}
	return -1
}

func (r *calibratedCheck) depth(i int) int {
	if before := max(r.producer[i], r.owner(i)); before >= 0 {
		return min(r.depth(before)+1, 2)
	}
	return 0
}

func (r *calibratedCheck) judge(ctx context.Context, i int) error {
	pair, failed := r.pairs[i], r.verdicts[i].fault != ""
	defer pair.release()
	if len(pair.Source.Shape) < 2 {
		return r.judgeVector(i)
	}
	f := r.newFit(i)
	isRescaled := f.factors != nil && !r.isStaleRouter(i) || f.rowGains != nil && failed
	if !pair.Candidate.IsPacked() && !isRescaled {
		return nil
	}
	err := f.measure(ctx)
	if err == nil {
		r.verdicts[i] = f.verdict()
		r.gains[i] = f.knownGains(r.verdicts[i])
	}
	return err
}

// newFit prepares to measure a matrix whose producer has been judged.
func (r *calibratedCheck) newFit(i int) *fit {
	var factors []float64
	if producer := r.producer[i]; producer >= 0 {
		factors = r.gains[producer].columnFactors(r.pairs[i].Source.Shape[1], r.heads)
	}
	if r.mappings[r.pairs[i].Source.Name].Squared {
		for column, factor := range factors {
			factors[column] = factor * factor
		}
	}
	return newFit(r.pairs[i], factors, r.isProducer[i] && !r.noFolds)
}

// isStaleRouter tells a router that was left as it was when its norm was rescaled, as AutoAWQ leaves them.
func (r *calibratedCheck) isStaleRouter(i int) bool {
	return router.MatchString(r.pairs[i].Source.Name) && !r.pairs[i].Candidate.IsPacked() && r.producer[i] >= 0 && r.gains[r.producer[i]] != nil &&
		r.verdicts[i].fault == "" && !r.verdicts[i].isUnfolded
}

// judgeVector finds the gains of a norm, and holds a bias to those of its weight.
func (r *calibratedCheck) judgeVector(i int) error {
	pair, owner := r.pairs[i], r.owner(i)
	isRescaledBias := owner >= 0 && len(r.gains[owner]) == pair.Source.Elements()
	if !isRescaledBias && (!r.isProducer[i] || r.verdicts[i].fault == "") {
		return nil
	}
	source, err := DecodeAll(pair.Source)
	if err != nil {
		return err
	}
	candidate, err := DecodeAll(pair.Candidate)
	if err != nil {
		return err
	}
	if !isRescaledBias {
		r.judgeNorm(i, source, candidate)
		return nil
	}
	for channel, gain := range r.gains[owner] {
		if source[channel] *= float32(gain); math.IsNaN(gain) {
			source[channel] = candidate[channel]
		}
	}
	r.verdicts[i] = pair.within(quant.Fast.Compare(source, candidate), codec.DenseLimits.Weight)
	return nil
}

// judgeNorm passes a norm whose change tuning explains or, by leaving its gains for its readers to undo, a fold may.
func (r *calibratedCheck) judgeNorm(i int, source, candidate []float32) {
	switch found := normGains(source, candidate, r.normOffset); {
	case found == nil:
	case !r.noFolds:
		r.gains[i], r.verdicts[i] = found, r.pairs[i].pass(quant.Error{})
	case found.mayBeTuned():
		r.verdicts[i] = r.pairs[i].pass(quant.Fast.Compare(source, candidate))
		r.tunedNorms.Add(1)
	}
}

// DecodeAll returns every value of a small weight, such as a norm or a bias.
func DecodeAll(weight *codec.Weight) ([]float32, error) {
	decoder, err := weight.Decoder()
	if err != nil {
		return nil, err
	}
	values := make([]float32, weight.Elements())
	reading(0, len(values), func() { decoder.Decode(quant.Fast, values, 0) }, weight)
	return values, nil
}

func (r *calibratedCheck) notes(byOutputs int) []string {
	norms, stale := 0, 0
	for i, pair := range r.pairs {
		if len(pair.Source.Shape) == 1 && r.gains[i] != nil {
			norms++
		}
		if r.isStaleRouter(i) {
			stale++
		}
	}
	notes := []string{"Calibration may clip weights and move one's error into others, so single elements were held to no bound. " +
		"Each quantized weight was held to the source as a whole, and by column and group."}
	if norms > 0 || slices.ContainsFunc(r.gains, gains.areFolded) {
		notes = append(notes, fmt.Sprintf("The candidate has scales folded into it, %d norms among them. They were recovered from the norms "+
			"and the producing layers, and the layers that read those had to undo exactly them.", norms))
	}
	if tuned := r.tunedNorms.Load(); tuned > 0 {
		notes = append(notes, fmt.Sprintf("%d norms differ from the source's, by no more than tuning explains.", tuned))
	}
	if byOutputs > 0 {
		notes = append(notes, fmt.Sprintf("%d weights are far from the source's, as error feedback leaves those whose inputs have outliers. "+
			"They passed by their outputs on the source's activations.", byOutputs))
	}
	if stale > 0 {
		notes = append(notes, fmt.Sprintf("%d routers or indexers read a rescaled norm but were not rescaled to match, which changes what they choose.", stale))
	}
	return notes
}

// areFolded reports whether many gains stray further from 1 than clipping would make them.
func (g gains) areFolded() bool {
	moved := slices.DeleteFunc(slices.Clone(g), func(gain float64) bool { return !(math.Abs(gain-1) > maxGainDrift) })
	return 4*len(moved) > len(g)
}
