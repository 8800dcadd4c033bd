package forward

import (
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/stream"
)

func randomWindows(lengths ...int) (windows [][]int32) {
	for i, length := range lengths {
		windows = append(windows, Tokens(uint64(i), length, 40))
	}
	return windows
}

func run(t *testing.T, source, candidate *codec.Model, windows [][]int32) (*report.Forward, error) {
	pair, err := model.OpenPair(Device(t), source, candidate)
	if err != nil {
		return nil, err
	}
	return Compare(t.Context(), pair, windows, nil)
}

func (l limits) compare(ctx context.Context, pair [2]*model.Stored, windows [][]int32,
	progress stream.Progress) (*report.Forward, error) {
	c, err := l.run(ctx, pair, windows, progress)
	if err != nil {
		return nil, err
	}
	return c.report(windows), nil
}

// logProbabilities runs one window by itself, and takes the softmax on the host in F64.
func logProbabilities(t *testing.T, m *codec.Model, window []int32) (rows [][]float64) {
	dev := Device(t)
	err := dev.Scope(func() error {
		stored := Must(model.Open(dev, m))(t)
		hidden := Must(stored.Run(t.Context(), window))(t)
		return stored.WithHead(func(head *model.Head) error {
			rows = slices.Collect(slices.Chunk(head.Forward(hidden).Float64s(), stored.Vocabulary))
			return nil
		})
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, row := range rows {
		var total float64
		for _, logit := range row {
			total += math.Exp(logit)
		}
		for i := range row {
			row[i] -= math.Log(total)
		}
	}
	return rows
}

func TestFiguresMatchTheirDefinitionsUnderAnyLimits(t *testing.T) {
	source := New(t, nil).Open(t)
	candidate := Convert(t, source, format.NF4{})
	windows := randomWindows(20, 20, 20, 7, 2, 20, 12)

	const tokens = 101
	want := report.Forward{Tokens: tokens, Windows: len(windows), PerplexitySource: 1, PerplexityCandidate: 1}
	var divergences []float64
	for _, window := range windows {
		p, q := logProbabilities(t, source, window), logProbabilities(t, candidate, window)
		for i := range window {
			var divergence float64
			for token := range p[i] {
				divergence += math.Exp(p[i][token]) * (p[i][token] - q[i][token])
			}
			divergences = append(divergences, divergence)
			want.KLMean += divergence / tokens
			if slices.Index(p[i], slices.Max(p[i])) == slices.Index(q[i], slices.Max(q[i])) {
				want.Top1Agreement += 1.0 / tokens
			}
			if i+1 < len(window) {
				want.PerplexitySource *= math.Exp(-p[i][window[i+1]] / float64(tokens-len(windows)))
				want.PerplexityCandidate *= math.Exp(-q[i][window[i+1]] / float64(tokens-len(windows)))
			}
		}
	}
	slices.Sort(divergences)
	want.KLP99, want.KLMax = divergences[99], divergences[100]

	for i, limits := range []limits{defaultLimits, {1, 1, 1, 1}, {60, 40, 1, 7}, {60, 8, 1, 39}} {
		got := Must(limits.compare(t.Context(), Must(model.OpenPair(Device(t), source, candidate))(t), windows, nil))(t)
		if i == 0 {
			// Each of these has a test of its own.
			want.KLStandardError, want.LayerErrors, want.KLHistogram = got.KLStandardError, got.LayerErrors, got.KLHistogram
			want.Top1StandardError = got.Top1StandardError
			want.PerplexitySourceStandardError = got.PerplexitySourceStandardError
			want.PerplexityCandidateStandardError = got.PerplexityCandidateStandardError
		}
		if diff := cmp.Diff(want, *got, cmpopts.EquateApprox(1e-4, 0)); diff != "" {
			t.Errorf("limits %v (-want +got):\n%s", limits, diff)
		}
	}
}

func TestAModelEqualsItself(t *testing.T) {
	m := New(t, Keys{"vocab_size": 5000}).Open(t)
	got := Must(run(t, m, m, randomWindows(9)))(t)
	want := &report.Forward{
		Tokens: 9, Windows: 1, Top1Agreement: 1, LayerErrors: []float64{0, 0},
		PerplexitySource: got.PerplexitySource, PerplexityCandidate: got.PerplexitySource,
		PerplexitySourceStandardError:    got.PerplexitySourceStandardError,
		PerplexityCandidateStandardError: got.PerplexitySourceStandardError,
		KLHistogram:                      report.Histogram{Edges: got.KLHistogram.Edges, Counts: make([]int, 40), Below: 9},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestATinyDivergenceSurvivesSlicing(t *testing.T) {
	keys, windows := Keys{"vocab_size": 3000}, randomWindows(8)
	nudged := New(t, keys)
	nudged.Weights[model.HeadName].Scale(1.0001)
	source, candidate := New(t, keys).Open(t), nudged.Open(t)
	p, q, want := logProbabilities(t, source, windows[0]), logProbabilities(t, candidate, windows[0]), 0.0
	for i := range p {
		for id := range p[i] {
			want += math.Exp(p[i][id]) * (p[i][id] - q[i][id]) / float64(len(p))
		}
	}
	got := Must(limits{64, 64, 1, 500}.compare(t.Context(), Must(model.OpenPair(Device(t), source, candidate))(t),
		windows, nil))(t).KLMean
	if !(want < 1e-7 && math.Abs(got/want-1) < 0.01) {
		t.Errorf("the mean KL is %g, want %g", got, want)
	}
}

func TestAQuantizedHeadIsSlicedToo(t *testing.T) {
	source, windows := New(t, nil).Open(t), randomWindows(12)
	candidate := ConvertWhere(t, source, format.NF4{}, func(name string) bool { return name == model.HeadName })
	rows, loss := logProbabilities(t, candidate, windows[0]), 0.0
	for i, target := range windows[0][1:] {
		loss -= rows[i][target] / 11
	}
	got := Must(limits{64, 64, 1, 7}.compare(t.Context(), Must(model.OpenPair(Device(t), source, candidate))(t), windows,
		nil))(t)
	if !(got.KLMean > 1e-4 && math.Abs(math.Log(got.PerplexityCandidate)-loss) < 1e-5) {
		t.Errorf("got %+v, want a perplexity of %v", got, math.Exp(loss))
	}
}

func TestLayerErrorsLocateAFault(t *testing.T) {
	keys := Keys{"num_hidden_layers": 3}
	faulty := New(t, keys)
	faulty.Weights["model.layers.1.mlp.down_proj.weight"].Scale(2)
	got := Must(run(t, New(t, keys).Open(t), faulty.Open(t), randomWindows(16, 16)))(t).LayerErrors
	if !(got[0] == 0 && got[1] > 0.1 && got[2] > 0.1) {
		t.Errorf("layer errors %v, want none before layer 1", got)
	}
}

func TestAMassiveTokenDoesNotHideTheOthers(t *testing.T) {
	// The blocks add nothing, so each token's error is its embedding's: none for token 0, a half for token 1.
	build := func(factor float32) *codec.Model {
		c := New(t, nil)
		for name, weight := range c.Weights {
			if strings.Contains(name, "_proj") {
				weight.Scale(0)
			}
		}
		rows := c.Weights[model.EmbeddingName].Values
		Weight{Values: rows[:32]}.Scale(1e4)
		Weight{Values: rows[32:64]}.Scale(factor)
		return c.Open(t)
	}
	got := Must(run(t, build(1), build(1.5), [][]int32{{0, 1, 1, 1}}))(t).LayerErrors[1]
	if want := math.Sqrt(0.25 * 3 / 4); !(math.Abs(got-want) < 1e-6) {
		t.Errorf("layer error %v, want %v", got, want)
	}
}

func TestEachSideRunsUnderItsOwnConfig(t *testing.T) {
	got := Must(run(t, New(t, nil).Open(t), New(t, Keys{"rope_theta": 50}).Open(t), randomWindows(32)))(t)
	if !(got.KLMean > 0.01) {
		t.Errorf("another rope base gives a KL of %v", got.KLMean)
	}
}

func TestStandardErrorCountsWindowsNotTokens(t *testing.T) {
	// Three windows with means 1, 2 and 6 have a sample variance of 7, however long they are.
	for _, length := range []int{2, 500} {
		var values []float32
		for _, mean := range []float32{1, 2, 6} {
			values = append(values, slices.Repeat([]float32{mean}, length)...)
		}
		got := standardError(clusters(values, randomWindows(length, length, length), 0))
		if want := math.Sqrt(7.0 / 3); !(math.Abs(got-want) < 1e-12) {
			t.Errorf("windows of %d: got %v, want %v", length, got, want)
		}
	}
	if got := standardError(clusters([]float32{1, 3}, randomWindows(2), 0)); got != 1 {
		t.Errorf("a lone window: got %v, want 1", got)
	}
}

func TestNonFiniteValuesNameSideAndLayer(t *testing.T) {
	for name, want := range map[string]NonFiniteError{
		"model.layers.0.self_attn.k_proj.weight": {Layer: 0},
		"model.layers.1.mlp.up_proj.weight":      {Layer: 1},
		model.HeadName:                           {Layer: 2, Logits: true},
	} {
		for _, bad := range []float64{math.NaN(), math.Inf(1)} {
			for _, want.Side = range []Side{Source, Candidate} {
				pair := [2]Checkpoint{New(t, nil), New(t, nil)}
				pair[want.Side].Weights[name].Values[5] = float32(bad)
				_, err := run(t, pair[Source].Open(t), pair[Candidate].Open(t), randomWindows(16))
				if got, ok := errors.AsType[*NonFiniteError](err); !ok || *got != want {
					t.Errorf("%v in %s: got %v, want %v", bad, name, err, &want)
				}
			}
		}
	}
}

func TestAWildCandidateStillGivesAReport(t *testing.T) {
	wild := New(t, nil)
	wild.Weights[model.HeadName].Scale(1e6)
	got := Must(run(t, New(t, nil).Open(t), wild.Open(t), randomWindows(16)))(t)
	if _, err := (&report.Report{Forward: got}).Marshal(); err != nil || !(got.KLMean > 1e3) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestRefusals(t *testing.T) {
	m := New(t, nil).Open(t)
	for cause, windows := range map[string][][]int32{"no text": nil, "at least 2": {{1}}, "token id 40": {{1, 2}, {1, 40}}} {
		if _, err := run(t, m, m, windows); !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v", cause, err)
		}
	}
	if _, err := run(t, m, New(t, Keys{"vocab_size": 41}).Open(t), randomWindows(4)); !job.IsRefusal(err) {
		t.Errorf("another vocabulary: got %v", err)
	}
}

func TestMemoryIsBounded(t *testing.T) {
	peak := func(layers, vocabulary, windows int) int {
		m, dev := New(t, Keys{"num_hidden_layers": layers, "vocab_size": vocabulary}).Open(t), Device(t)
		Must(limits{128, 64, 1, 100}.compare(t.Context(), Must(model.OpenPair(dev, m, m))(t),
			randomWindows(slices.Repeat([]int{32}, windows)...), nil))(t)
		return dev.PeakBytes()
	}
	base := peak(2, 200, 4)
	for name, got := range map[string]int{"depth": peak(12, 200, 4), "vocabulary": peak(2, 2000, 4),
		"windows": peak(2, 200, 40)} {
		if got > base+base/20 {
			t.Errorf("memory grows with %s, from %d to %d bytes", name, base, got)
		}
	}
}

func TestProgressAndCancellation(t *testing.T) {
	m, windows := New(t, nil).Open(t), randomWindows(16, 8)
	var seen []int64
	Must(Compare(t.Context(), Must(model.OpenPair(Device(t), m, m))(t), windows, func(done, total int64) {
		seen = append(seen, done*1000/total)
	}))(t)
	if !slices.IsSorted(seen) || len(seen) < 8 || seen[len(seen)-1] != 1000 {
		t.Errorf("progress went %v", seen)
	}
	for stop := range len(seen) - 1 {
		ctx, cancel := context.WithCancel(t.Context())
		calls := 0
		_, err := Compare(ctx, Must(model.OpenPair(Device(t), m, m))(t), windows, func(int64, int64) {
			if calls++; calls > stop {
				cancel()
			}
		})
		if cancel(); !errors.Is(err, context.Canceled) || calls != stop+1 {
			t.Errorf("cancelled at step %d: went on to step %d, and returned %v", stop+1, calls, err)
		}
	}
}
