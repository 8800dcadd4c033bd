package target_test

import (
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
)

func TestInt8ThatWouldNotLoadIsRefused(t *testing.T) {
	planInt8 := func(keys modeltest.Keys, skip ...string) error {
		encoding := job.Encoding{To: job.ToInt8, Skip: skip, MaxShardSize: 1 << 30}
		_, err := plan.New(modeltest.New(t, keys).Open(t), job.Location{}, encoding)
		return err
	}
	odd := modeltest.Keys{"intermediate_size": 50}
	requireRefusal(t, planInt8(odd), "50 inputs", "--skip model.layers.0.mlp.down_proj")
	if err := planInt8(odd, "down_proj"); err != nil {
		t.Errorf("with the odd layers skipped: %v", err)
	}
	requireRefusal(t, planInt8(modeltest.Mixture("mixtral", nil), "experts"), "dense experts", "--to fp8")
}
