package plan_test

import (
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
)

func TestEveryListedTargetPlans(t *testing.T) {
	source := modeltest.New(t, modeltest.Keys{"intermediate_size": 64}).Open(t)
	for _, name := range job.Targets {
		encoding, source := job.Encoding{To: name}, source
		if name == job.ToGGUF { // which needs a tokenizer
			encoding.Type, source = job.TypeF16, modeltest.OpenPath(t, "../../testdata/tiny-llama-fp8")
		}
		if err := encoding.Normalize(); err != nil {
			t.Fatal(err)
		}
		planned := modeltest.Must(plan.New(source, job.Location{}, encoding))(t)
		if parsed := modeltest.Must(plan.Parse(planned.Marshal()))(t); parsed.Key() != planned.Key() {
			t.Errorf("the plan for %s changes its key when it is parsed", name)
		}
	}
}

func TestUnknownTargetsAndFormatsAreRefused(t *testing.T) {
	source := modeltest.New(t, nil).Open(t)
	if _, err := plan.New(source, job.Location{}, job.Encoding{To: "fp6"}); !job.IsRefusal(err) {
		t.Errorf("planning an unknown target: got %v, want a refusal", err)
	}
	for name, damage := range map[string]func(*plan.Plan, *plan.Entry){
		"an unknown target":       func(p *plan.Plan, _ *plan.Entry) { p.Encoding.To = "fp6" },
		"an unknown format":       func(_ *plan.Plan, e *plan.Entry) { e.From, e.To = "fp6", "fp6" },
		"another target's format": func(_ *plan.Plan, e *plan.Entry) { e.To = "nf4" },
		"a copy in another dtype": func(_ *plan.Plan, e *plan.Entry) { e.To = "i32" },
	} {
		planned := modeltest.Must(plan.New(source, job.Location{}, job.Encoding{To: job.ToBF16, MaxShardSize: 1 << 30}))(t)
		damage(planned, &planned.Units[0].Weights[0])
		if _, err := plan.Parse(planned.Marshal()); !job.IsRefusal(err) {
			t.Errorf("parsing a plan with %s: got %v, want a refusal", name, err)
		}
	}
}
