package target_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/plan"
)

func planAWQ(t *testing.T, hidden, intermediate int, encoding job.Encoding) (*plan.Plan, error) {
	source := openFixture(t, fixture.Spec{Keys: fixture.Keys{
		"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": 4, "num_key_value_heads": 2,
		"head_dim": 64, "num_hidden_layers": 2,
	}})
	encoding.To = job.ToAWQ
	if err := encoding.Normalize(); err != nil {
		return nil, err
	}
	return plan.New(source, job.Location{}, encoding)
}

func TestAWQGroupsAndRanks(t *testing.T) {
	for _, test := range []struct {
		hidden, intermediate, requested, size int
		note                                  string
	}{
		{128, 512, 0, 128, "sizes: 1, 2."},
		{128, 384, 0, 128, "sizes: 1."},
		{128, 384, 32, 32, "sizes: 1, 2, 4."},
		{192, 512, 0, 64, "so groups hold 64 weights. The shapes suit vLLM's tensor-parallel sizes: 1, 2, 4."},
	} {
		got := modeltest.Must(planAWQ(t, test.hidden, test.intermediate, job.Encoding{GroupSize: test.requested}))(t)
		if notes := strings.Join(got.Overview.Notes, " "); got.Encoding.GroupSize != test.size ||
			!strings.Contains(notes, test.note) {
			t.Errorf("%+v: got groups of %d and the notes %q", test, got.Encoding.GroupSize, notes)
		}
	}
	_, err := planAWQ(t, 192, 512, job.Encoding{GroupSize: 128})
	requireRefusal(t, err, "192]", "--group-size 64 fits")
	_, err = planAWQ(t, 128, 80, job.Encoding{})
	requireRefusal(t, err, "--skip model.layers.0.mlp.down_proj")
}

func TestAWQBlocksComeLastAndInOrder(t *testing.T) {
	got := modeltest.Must(planAWQ(t, 128, 128, job.Encoding{MaxShardSize: 1}))(t)
	stages := got.Stages()
	if len(stages) != 2 || stages[0].OnDevice || !stages[1].OnDevice || len(stages[1].Sizes) != 2 {
		t.Fatalf("the stages are %+v", stages)
	}
	for layer, prefix := range []string{"model.layers.0.", "model.layers.1."} {
		weights := got.Units[got.Calibration.FirstUnit+layer].Weights
		for _, entry := range weights {
			if len(weights) != 9 || !strings.HasPrefix(entry.Name, prefix) {
				t.Fatalf("block %d writes %+v", layer, weights)
			}
		}
	}
}

func TestAWQOptions(t *testing.T) {
	got := modeltest.Must(planAWQ(t, 128, 128, job.Encoding{AWQStages: "range, scales"}))(t).Encoding
	if got.AWQStages != "scales,range" || got.CalibrationSamples != 128 || got.Layout != job.LayoutCompressedTensors {
		t.Errorf("got %+v", got)
	}
	for flag, encoding := range map[string]job.Encoding{
		"awq-stages":          {To: job.ToAWQ, AWQStages: "none,range"},
		"calibration":         {To: job.ToAWQ, AWQStages: job.NoStages, Calibration: "text"},
		"calibration-samples": {To: job.ToFP8, CalibrationSamples: 8},
	} {
		if misuse, ok := errors.AsType[*job.UsageError](encoding.Normalize()); !ok || misuse.Flag != flag {
			t.Errorf("%+v gave %v", encoding, misuse)
		}
	}
}
