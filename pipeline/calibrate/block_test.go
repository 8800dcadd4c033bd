package calibrate

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/corpus"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/validate/thirdparty"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/storage"
)

func requireNoneWorse(t *testing.T, calibration *report.Calibration) {
	t.Helper()
	for _, layer := range calibration.Layers {
		for _, linear := range layer.Linears {
			if !(linear.Error <= 1.01*linear.PlainError) {
				t.Errorf("layer %d: %+v is worse than plain rounding", layer.Layer, linear)
			}
		}
	}
}

// trainedSample returns the sample checkpoint, some text to calibrate on, and some of another kind.
func trainedSample(t *testing.T) (source *codec.Model, windows, heldOut [][]int32) {
	t.Helper()
	words := Must(tokenizer.Open(t.Context(), sample))(t)
	windows, _, err := corpus.Calibration(t.Context(), corpus.Request{Tokenizer: words, Count: 32, Length: 128})
	if err != nil {
		t.Fatal(err)
	}
	return OpenPath(t, sample), windows, Must(corpus.Windows(t.Context(),
		corpus.Request{Tokenizer: words, Count: 4, Length: 128}))(t)
}

// requireAccepted judges an output as `requant validate` would, knowing nothing of how it was made.
func requireAccepted(t *testing.T, source, output *codec.Model) {
	t.Helper()
	if findings := Must(thirdparty.CompareWeights(t.Context(), source, output, noProgress))(t); findings.Failed > 0 {
		t.Errorf("an outside check fails: %+v", findings.Weights)
	}
}

// requireUnchanged looks at the weights whose names hold any of some parts.
func requireUnchanged(t *testing.T, source, output *codec.Model, parts ...string) {
	t.Helper()
	var pairs []validate.Pair
	for _, weight := range source.Weights() {
		if slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(weight.Name, part) }) {
			written, _ := output.Weight(weight.Name)
			pairs = append(pairs, validate.Pair{Source: weight, Candidate: written})
		}
	}
	if comparison := Must(validate.CompareWeights(t.Context(), pairs, noProgress))(t); len(pairs) == 0 ||
		comparison.Failed > 0 {
		t.Errorf("of %d weights, these changed: %v", len(pairs), comparison.Faults)
	}
}

func TestEachStageBringsATrainedModelCloser(t *testing.T) {
	source, windows, heldOut := trainedSample(t)
	plain := newRig(t, source, job.Encoding{AWQStages: job.NoStages}, nil).finish().kl(heldOut)
	for stages, share := range map[string]float64{"scales,range": 0.95, "": 0.5} {
		r := newRig(t, source, job.Encoding{AWQStages: stages}, windows).finish()
		if kl := r.kl(heldOut); !(kl < share*plain) {
			t.Errorf("stages %q: the KL is %g, and %g under plain rounding", stages, kl, plain)
		}
		calibration := r.report().Calibration
		requireNoneWorse(t, calibration)
		if usedFeedback := calibration.Layers[0].Linears[0].Feedback > 0; usedFeedback != (stages == "") ||
			calibration.Windows != 32 {
			t.Errorf("stages %q: the report is %+v", stages, calibration)
		}
	}
}

func TestEveryFamilyInBothLayouts(t *testing.T) {
	for i, family := range fixture.Families {
		t.Run(family, func(t *testing.T) {
			source := openFixture(t, fixture.Spec{Family: family, FP8: i%3 == 0})
			encoding := job.Encoding{Layout: layoutFor(family, i%2 == 1), PackExperts: true}
			// Over the whole vocabulary a random model's inputs have no structure, and calibration has nothing to learn.
			const vocabulary = 24
			windows := slices.Collect(slices.Chunk(Tokens(1, 24*32, vocabulary), 32))
			windows, heldOut := windows[:16], windows[16:]
			r := newRig(t, source, encoding, windows).finish()
			calibration := r.report().Calibration
			requireNoneWorse(t, calibration)
			requireAccepted(t, source, r.output())
			encoding.AWQStages = job.NoStages
			if kl, plain := r.kl(heldOut), newRig(t, source, encoding, nil).finish().kl(heldOut); !(kl < plain) {
				t.Errorf("the KL is %g, and %g under plain rounding", kl, plain)
			} else {
				t.Logf("%.2f of plain rounding's KL", kl/plain)
			}
			if experts := specOf(t, source).Experts(); experts != nil {
				routed := 0
				for _, tokens := range calibration.Layers[len(calibration.Layers)-1].ExpertTokens {
					routed += tokens
				}
				if want := 16 * 32 * experts.Rule.PerToken; routed != want {
					t.Errorf("the experts got %d tokens, not %d", routed, want)
				}
			}
		})
	}
}

func TestAnExpertThatIsNeverChosenFallsBack(t *testing.T) {
	c := New(t, Mixture("mixtral", Keys{"intermediate_size": 64, "num_experts_per_tok": 1, "num_hidden_layers": 1}))
	// Expert 3 scores the mean of two others, and so never beats both.
	router := c.Weights["model.layers.0.block_sparse_moe.gate.weight"].Values
	for i := range 32 {
		router[3*32+i] = (router[i] + router[32+i]) / 2
	}
	source := c.Open(t)
	r := newRig(t, source, job.Encoding{}, randomWindows(t, source, 1, 32, 32)).finish()
	verdict := r.report()
	layer := verdict.Calibration.Layers[0]
	if layer.ExpertTokens[3] != 0 || !slices.Equal(layer.ColdExperts, []int{3}) || layer.Fallback == "" ||
		!strings.Contains(strings.Join(verdict.Notes, " "), "1 of 4 experts") {
		t.Errorf("the report has %+v and the notes %q", layer, verdict.Notes)
	}
	if cold, _ := r.output().Weight("model.layers.0.block_sparse_moe.experts.3.w2.weight"); cold.Format != format.NamePackedInt4 {
		t.Errorf("the cold expert is %s", cold.Format)
	}
	requireNoneWorse(t, verdict.Calibration)
}

func TestHardModelsGiveSoundResults(t *testing.T) {
	const prefix = "model.layers.0."
	set := func(c Checkpoint, name string, from, to int, value float32) {
		for i := from; i < to; i++ {
			c.Weights[prefix+name+".weight"].Values[i] = value
		}
	}
	for name, damage := range map[string]func(Checkpoint){
		"dead channels":  func(c Checkpoint) { set(c, "input_layernorm", 0, 20, 0) },
		"a dead input":   func(c Checkpoint) { set(c, "post_attention_layernorm", 0, 32, 0) },
		"a huge channel": func(c Checkpoint) { set(c, "post_attention_layernorm", 5, 6, 1e4) },
		"a zero weight":  func(c Checkpoint) { c.Weights[prefix+"self_attn.v_proj.weight"].Scale(0) },
		"a tiny weight":  func(c Checkpoint) { c.Weights[prefix+"mlp.up_proj.weight"].Scale(1e-6) },
		"a large weight": func(c Checkpoint) { set(c, "mlp.down_proj", 7, 8, 4e4) },
		"degenerate groups": func(c Checkpoint) {
			set(c, "mlp.down_proj", 0, 32, 0)
			set(c, "mlp.down_proj", 32, 64, 0.3)
			set(c, "mlp.up_proj", 0, 32, -0.1)
		},
		"one token throughout": func(c Checkpoint) {
			rows := c.Weights["model.embed_tokens.weight"].Values
			for i := range rows {
				rows[i] = rows[i%32]
			}
		},
	} {
		for _, layout := range []string{job.LayoutCompressedTensors, job.LayoutGEMM} {
			t.Run(name+" "+layout, func(t *testing.T) {
				c := smallLlama(t, 1)
				damage(c)
				source := c.Open(t)
				r := newRig(t, source, job.Encoding{Layout: layout}, randomWindows(t, source, 1, 16, 32)).finish()
				requireNoneWorse(t, r.report().Calibration)
				heldOut, plainly := randomWindows(t, source, 2, 8, 32), newRig(t, source,
					job.Encoding{Layout: layout, AWQStages: job.NoStages}, nil)
				// Where one channel swamps the rest, a few tokens decide the KL, so the margin is wide.
				if kl, plain := r.kl(heldOut), plainly.finish().kl(heldOut); !(kl < 1.5*plain) {
					t.Errorf("the KL is %g, and %g under plain rounding", kl, plain)
				}
			})
		}
	}
}

func TestTooFewTokensStillRound(t *testing.T) {
	source := smallLlama(t, 2).Open(t)
	calibration := newRig(t, source, job.Encoding{},
		randomWindows(t, source, 1, 1, round.MinTokens-1)).finish().report().Calibration
	requireNoneWorse(t, calibration)
	if first := calibration.Layers[0].Linears[0]; first.Feedback+first.Scales != 0 || first.Range != 1 {
		t.Errorf("got %+v, want the range search alone", first)
	}
}

func TestUnstorableWeightsAreRefusedByName(t *testing.T) {
	for _, test := range []struct {
		name, layout string
		value        float64
		want         string
	}{
		{"mlp.up_proj", "", math.NaN(), "mlp.up_proj.weight holds NaN"},
		{"input_layernorm", "", math.Inf(-1), "input_layernorm.weight holds NaN or an infinity"},
		{"self_attn.o_proj", job.LayoutGEMM, 7e4, "o_proj.weight holds 70000, too large for the F16"},
		{"mlp.up_proj", "", 1e25, "down_proj.weight cannot be calibrated"},
		{"post_attention_layernorm", "", 1e30, "after layer 0 is not finite"},
	} {
		c := smallLlama(t, 2)
		c.Weights["model.layers.0."+test.name+".weight"].Values[3] = float32(test.value)
		source := c.Open(t)
		r := newRig(t, source, job.Encoding{Layout: test.layout}, randomWindows(t, source, 1, 4, 32))
		if _, err := r.attempt(0); !job.IsRefusal(err) || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%+v: got %v", test, err)
		}
	}
}

func TestASkippedLayerIsLeftAsItIs(t *testing.T) {
	source := smallLlama(t, 1).Open(t)
	r := newRig(t, source, job.Encoding{Skip: []string{"k_proj", "down_proj"}}, randomWindows(t, source, 1, 16, 32)).finish()
	output := r.output()
	for _, name := range []string{"self_attn.v_proj", "mlp.down_proj", "input_layernorm"} {
		want, _ := source.Weight("model.layers.0." + name + ".weight")
		if got, _ := output.Weight(want.Name); !slices.Equal(got.Parts[0].Data(), want.Parts[0].Data()) {
			t.Errorf("%s has changed", name)
		}
	}
	if linears := r.report().Calibration.Layers[0].Linears; len(linears) != 3 {
		t.Errorf("got %+v, want o, gate and up", linears)
	}
}

func TestPreparation(t *testing.T) {
	source := OpenPath(t, sample)
	prepare := func(encoding job.Encoding, seqLen int) (Preparation, job.Prepared) {
		var checks job.Prepared
		p := Preparation{Plan: newPlan(t, source, encoding), Source: source, SeqLen: seqLen, Offline: true}
		if err := p.Prepare(t.Context(), &checks); err != nil {
			t.Fatal(err)
		}
		return p, checks
	}
	short, checks := prepare(job.Encoding{CalibrationSamples: 2}, 16)
	long, _ := prepare(job.Encoding{CalibrationSamples: 2}, 4096)
	if short.Plan.Key() == long.Plan.Key() || !(checks.Flops > 0) || checks.MemoryBytes <= 0 {
		t.Errorf("the keys are %s and %s, and the costs %+v", short.Plan.Key(), long.Plan.Key(), checks)
	}
	if notes := short.Plan.Calibration.Notes; len(notes) != 1 || !strings.Contains(notes[0], "rounded without calibration") ||
		len(long.Plan.Calibration.Notes) != 0 {
		t.Errorf("the notes are %q and %q", short.Plan.Calibration.Notes, long.Plan.Calibration.Notes)
	}
	perToken := int64(2 * 2 * specOf(t, source).Hidden)
	if more := long.Plan.Overview.DiskBytes - short.Plan.Overview.DiskBytes; more < 2*(4096-16)*perToken {
		t.Errorf("longer windows add only %d bytes of disk", more)
	}
	if onHub, _ := prepare(job.Encoding{Calibration: "some/data"}, 512); onHub.Plan.Calibration.Windows != nil {
		t.Error("a preview read a Hub data set")
	}

	confined := Preparation{Plan: newPlan(t, source, job.Encoding{Calibration: sample + "/config.json"}), Source: source,
		SeqLen: 8}
	confined.Roots = Must(storage.NewRoots(t.TempDir()))(t)
	if err := confined.Prepare(t.Context(), &checks); !job.IsRefusal(err) || !strings.Contains(err.Error(), "outside") {
		t.Errorf("data outside the roots gave %v", err)
	}
}
