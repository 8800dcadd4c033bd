package calibrate

import (
	"math"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
)

var calibratedNF4 = job.Encoding{To: job.ToNF4, Calibrated: true}

// wideLlama has widths that take NF4's blocks.
func wideLlama(t *testing.T, layers int) Checkpoint {
	return New(t, Keys{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers, "vocab_size": 200})
}

func TestCalibratedNF4IsCloserThanPlain(t *testing.T) {
	source, windows, heldOut := trainedSample(t)
	plain := newRig(t, source, job.Encoding{To: job.ToNF4}, nil)
	for _, doubleQuant := range []bool{true, false} {
		encoding := calibratedNF4
		encoding.DoubleQuant = &doubleQuant
		r := newRig(t, source, encoding, windows).finish()
		if kl, limit := r.kl(heldOut), 0.6*plain.kl(heldOut); !(kl < limit) {
			t.Errorf("double quantization %v: the KL is %g, above %g", doubleQuant, kl, limit)
		}
		requireNoneWorse(t, r.report().Calibration)
		requireAccepted(t, source, r.output())
		if doubleQuant && (r.Plan.Config != plain.Plan.Config ||
			r.Plan.Overview.OutputBytes != plain.Plan.Overview.OutputBytes) {
			t.Error("the config or the size differs from plain NF4's")
		}
		// An adapter that is trained on the output has to fit the source too.
		requireUnchanged(t, source, r.output(), "layernorm")
	}
}

// One huge weight makes double quantization coarse for the 255 blocks around it, even to a negative absmax.
func TestCalibratedNF4RoundsAgainstTheStoredAbsmax(t *testing.T) {
	c := wideLlama(t, 1)
	c.Weights["model.layers.0.mlp.up_proj.weight"].Values[70] = 300
	c.Weights["model.layers.0.self_attn.v_proj.weight"].Scale(0)
	source := c.Open(t)
	r := newRig(t, source, calibratedNF4, randomWindows(t, source, 1, 16, 32)).finish()
	requireNoneWorse(t, r.report().Calibration)
}

// Double quantization stores the absmax of a weak row far too large, too small or negative. That is neither
// a fold nor damage.
func TestWeakRowsOfNF4PassAnOutsideCheck(t *testing.T) {
	const width = 64
	for _, outlier := range []float32{2, 20} {
		c := wideLlama(t, 2)
		for _, layer := range []string{"0", "1"} {
			up := c.Weights["model.layers."+layer+".mlp.up_proj.weight"].Values
			for row := range width {
				Weight{Values: up[row*width:][:width]}.Scale(float32(math.Pow(10, -1-2.5*float64(row)/width)))
			}
			up[100*width+3] = outlier
		}
		source := c.Open(t)
		for _, encoding := range []job.Encoding{calibratedNF4, {To: job.ToNF4, Tune: 16}} {
			requireAccepted(t, source, newRig(t, source, encoding, randomWindows(t, source, 1, 16, 16)).finish().output())
		}
	}
}

func TestCalibratedNF4RefusesWidthsThatCutABlock(t *testing.T) {
	source, encoding := smallLlama(t, 1).Open(t), calibratedNF4
	if err := encoding.Normalize(); err != nil {
		t.Fatal(err)
	}
	_, err := plan.New(source, job.Location{}, encoding)
	if !job.IsRefusal(err) || !strings.Contains(err.Error(), "multiple of 64; --skip model.layers.0.") {
		t.Errorf("got %v", err)
	}
}
