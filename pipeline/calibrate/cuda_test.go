//go:build cuda

package calibrate

import (
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/cuda"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/tensor"
)

func TestBlocksOnACard(t *testing.T) {
	source := New(t, Keys{"intermediate_size": tensor.PanelRows + 32, "vocab_size": 200}).Open(t)
	windows := randomWindows(t, source, 1, 16, 32)
	onCard := func() *rig {
		r := newRig(t, source, job.Encoding{}, windows)
		r.open = func() tensor.Backend { return Must(cuda.Open(0))(t) }
		return r.finish()
	}
	first := onCard()
	if second := onCard(); !slices.Equal(first.checksums(), second.checksums()) {
		t.Errorf("two runs wrote %v and %v", first.checksums(), second.checksums())
	}
	got, want := first.report().Calibration, newRig(t, source, job.Encoding{}, windows).finish().report().Calibration
	for layer := range want.Layers {
		for i, onCPU := range want.Layers[layer].Linears {
			if linear := got.Layers[layer].Linears[i]; !(math.Abs(linear.Error/onCPU.Error-1) < 0.15) {
				t.Errorf("layer %d: the card gives %+v, and the CPU %+v", layer, linear, onCPU)
			}
		}
	}
}

func TestTuningOnACard(t *testing.T) {
	source, encoding := wideLlama(t, 1).Open(t), job.Encoding{To: job.ToNF4, Tune: 3}
	windows := randomWindows(t, source, 1, 16, 16)
	onCard := newRig(t, source, encoding, windows)
	onCard.open = func() tensor.Backend { return Must(cuda.Open(0))(t) }
	got := onCard.finish().report().Calibration.Layers[0].Tuning
	want := newRig(t, source, encoding, windows).finish().report().Calibration.Layers[0].Tuning
	for i, onCPU := range want.Points {
		if point := got.Points[i]; !(math.Abs(point.HeldOut/onCPU.HeldOut-1) < 0.15 && math.Abs(point.Training-onCPU.Training) <= 0.15*onCPU.Training) {
			t.Errorf("the card gives %+v, and the CPU %+v", point, onCPU)
		}
	}
}
