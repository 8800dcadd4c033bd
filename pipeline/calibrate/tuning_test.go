package calibrate

import (
	"cmp"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/convert"
	"github.com/requant-project/requant/tensor"
)

func TestTuningBringsATrainedModelCloser(t *testing.T) {
	source, windows, heldOut := trainedSample(t)
	for _, encoding := range []job.Encoding{{}, calibratedNF4} {
		untuned := newRig(t, source, encoding, windows).finish().kl(heldOut)
		encoding.Tune = 40
		r := newRig(t, source, encoding, windows).finish()
		if kl := r.kl(heldOut); !(kl < 0.95*untuned) {
			t.Errorf("%q: the KL is %g, and %g untuned", encoding.To, kl, untuned)
		}
		requireAccepted(t, source, r.output())
	}
}

// statesAfterBlocks runs whole models, as tuning never does, and returns what each block gives.
func statesAfterBlocks(t *testing.T, weights *codec.Model, window []int32) (states [][]float64) {
	dev := Device(t)
	err := dev.Scope(func() error {
		stored := Must(model.Open(dev, weights))(t)
		hidden := Must(stored.Embed(window))(t)
		return model.Stream(t.Context(), stored.Places(), func(_ model.Place, block *model.Block) error {
			hidden = block.Forward(hidden).Cast(tensor.BF16).Cast(tensor.F32).Keep()
			states = append(states, stored.HiddenState(hidden).Float64s())
			return nil
		})
	})
	if err != nil {
		t.Fatal(err)
	}
	return states
}

func relativeLoss(got, want []float64, width int) (loss float64) {
	for from := 0; from < len(want); from += width {
		var misses, size float64
		for i := from; i < from+width; i++ {
			misses, size = misses+(got[i]-want[i])*(got[i]-want[i]), size+want[i]*want[i]
		}
		loss += misses / size * float64(width) / float64(len(want))
	}
	return loss
}

func TestTheReportedLossIsTheWrittenModels(t *testing.T) {
	for i, family := range fixture.Families {
		t.Run(family, func(t *testing.T) {
			source := openFixture(t, fixture.Spec{Family: family, FP8: i%3 == 1})
			encoding := job.Encoding{Layout: layoutFor(family, i%2 == 0), PackExperts: true, Tune: 12, Fast: true}
			windows := randomWindows(t, source, 1, 8, 128)
			r := newRig(t, source, encoding, windows).finish()
			got, want := statesAfterBlocks(t, r.output(), windows[7]), statesAfterBlocks(t, source, windows[7])
			for layer, figures := range r.report().Calibration.Layers {
				kept := figures.Tuning.Kept()
				// Tuning rounds states to BF16 at other points than this test does, which adds about 3e-6 each time.
				loss := relativeLoss(got[layer], want[layer], specOf(t, source).Hidden)
				if !(math.Abs(loss-kept.HeldOut) < 0.1*kept.HeldOut+3e-6) {
					t.Errorf("layer %d: the loss is %g, and the report has %+v", layer, loss, figures.Tuning)
				}
				for _, point := range figures.Tuning.Points {
					if point.HeldOut < kept.HeldOut {
						t.Errorf("layer %d: %+v was kept, and %+v was better", layer, kept, point)
					}
				}
			}
		})
	}
}

func TestTuningTrainsRoutedExperts(t *testing.T) {
	source := New(t, Mixture("mixtral", Keys{"intermediate_size": 64, "num_hidden_layers": 1})).Open(t)
	windows := slices.Collect(slices.Chunk(Tokens(1, 144*32, 24), 32))
	encoding := job.Encoding{Skip: []string{"self_attn"}, AWQStages: job.StageRange}
	untuned := newRig(t, source, encoding, windows[16:]).finish()
	encoding.Tune = 300
	tuned := newRig(t, source, encoding, windows[16:]).finish()
	for _, projection := range []string{"w1", "w2", "w3"} {
		name := "model.layers.0.block_sparse_moe.experts.1." + projection + ".weight"
		before, _ := untuned.output().Weight(name)
		after, _ := tuned.output().Weight(name)
		if slices.Equal(before.Parts[0].Data(), after.Parts[0].Data()) {
			t.Errorf("%s is as it was calibrated", name)
		}
	}
	if kl, before := tuned.kl(windows[:16]), untuned.kl(windows[:16]); !(kl < 0.9*before) {
		t.Errorf("the KL is %g, and %g untuned", kl, before)
	}
}

func TestTuningHundredsOfLargeExpertsFitsACard(t *testing.T) {
	spec := Must(model.ParseConfig(Config(t, Mixture("qwen3_moe", Keys{
		"hidden_size": 4096, "head_dim": 128, "moe_intermediate_size": 1536, "num_experts": 128, "num_hidden_layers": 1,
	}))))(t)
	if planned := tuningMemory(spec, 128, 512); planned > 16e9 || planned < 10e9 {
		t.Errorf("the plan says %v", job.ByteSize(planned))
	}
}

func TestTuningLeavesSkippedLayersAndTheirNorms(t *testing.T) {
	source, windows, _ := trainedSample(t)
	r := newRig(t, source, job.Encoding{Tune: 8, Skip: []string{"layers.1", "layers.2.mlp"}}, windows[:8]).finish()
	requireUnchanged(t, source, r.output(), "layers.1.", "layers.2.mlp.", "layers.2.post_attention")
	if layers := r.report().Calibration.Layers; layers[1].Tuning != nil || len(layers[2].Tuning.Points) != 9 {
		t.Errorf("the curves are %+v and %+v", layers[1].Tuning, layers[2].Tuning)
	}
}

func TestTunedBytesDependOnThePlanAlone(t *testing.T) {
	source, encoding := wideLlama(t, 5).Open(t), job.Encoding{To: job.ToNF4, Tune: 6}
	windows := randomWindows(t, source, 1, 40, 16)
	first := newRig(t, source, encoding, windows).finish()
	if first.report().Calibration.Layers[4].Tuning.KeptStep == 0 {
		t.Fatal("tuning changed nothing, so the bytes would prove nothing")
	}
	remove := func(part string) func(*rig) {
		return func(r *rig) {
			for _, path := range r.spills() {
				if strings.Contains(path, part) {
					os.Remove(path)
				}
			}
		}
	}
	for name, mishap := range map[string]func(*rig){
		"more threads":             func(r *rig) { r.open = onThreads(3) },
		"the output's states lost": remove(".output-"),
		"all states lost":          remove(""),
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, source, encoding, windows)
			for range 3 {
				r.advance()
			}
			mishap(r)
			if got := r.finish().checksums(); !slices.Equal(got, first.checksums()) || len(r.spills()) > 0 {
				t.Errorf("got %v, want %v, and no files like %v", got, first.checksums(), r.spills())
			}
		})
	}
}

func TestTuningMemoryIsPlannedAndFlat(t *testing.T) {
	run := func(layers, windows, steps int) *rig {
		source := New(t, Keys{"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": layers,
			"vocab_size": 200}).Open(t)
		return newRig(t, source, job.Encoding{Tune: steps}, randomWindows(t, source, 1, windows, 64)).finish()
	}
	small, large := run(1, 8, 2), run(2, 8, 6)
	config := specOf(t, large.Source)
	if planned := max(tuningMemory(config, 8, 64), Memory(config, 8, 64, true)); large.peak > small.peak+small.peak/20 ||
		int64(large.peak) > planned {
		t.Errorf("the peak grows from %d to %d bytes, and the plan says %d", small.peak, large.peak, planned)
	}
}

func TestTheReadBackCatchesATunedBlockThatIsWorse(t *testing.T) {
	source := wideLlama(t, 2).Open(t)
	r := newRig(t, source, job.Encoding{Tune: 8, Fast: true}, randomWindows(t, source, 1, 40, 16))
	r.advance()
	r.withBlock(1, func(b *block) {
		b.attempt = Must(convert.NewAttempt(b.ctx, b.Job, b.task))(t)
		defer b.attempt.Close()
		if err := cmp.Or(b.quantize(), b.tune()); err != nil {
			t.Fatal(err)
		}
		p := b.params["model.layers.1.mlp.down_proj.weight"]
		slices.Reverse(p.trained.Codes.Codes)
		if err := cmp.Or(b.pack(p, p.trained.Codes), b.write()); err != nil {
			t.Fatal(err)
		}
		if unit := Must(b.attempt.Finish(b.ctx, b.verify))(t); !strings.Contains(unit.Fault, "before it was tuned") {
			t.Errorf("got %+v", unit)
		}
	})
}
