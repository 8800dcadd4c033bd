//go:build cuda

package search

import (
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/cuda"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/tensor"
)

func TestMeasuresOnACard(t *testing.T) {
	measureOnBoth(t, small(t, Keys{"num_hidden_layers": 2, "mlp_bias": true}))
}

func TestSharedKeysAndTheWidestHeadsOnACard(t *testing.T) {
	measureOnBoth(t, small(t, Gemma4(Keys{
		"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1,
		"global_head_dim": tensor.MaxHeadDim, "enable_moe_block": false, "rms_norm_eps": 10,
	})))
}

func measureOnBoth(t *testing.T, source *codec.Model) {
	t.Helper()
	measure := func(dev *tensor.Device) []float64 {
		r := newRig(t, source, job.Encoding{To: job.ToAWQ, AWQStages: job.StageScales}, 0, randomWindows(1, 2, 32))
		r.dev = dev
		m := r.meter()
		costs, measures := Must(m.measureCosts())(t), []float64{Must(m.divergence(asDense(m.modules[0])))(t)}
		for _, module := range m.modules {
			measures = append(measures, costs.ofBaseline(module))
		}
		return measures
	}
	card := tensor.NewDevice(Must(cuda.Open(0))(t))
	defer card.Close()
	got := measure(card)
	for i, want := range measure(Device(t)) {
		if !isNear(got[i], want, 0.05) {
			t.Errorf("measure %d is %.4g on the card and %.4g on the CPU", i, got[i], want)
		}
	}
}
