package validate

import (
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/model/modeltest"
)

func TestAModelWithoutAHeadIsJudgedByItsHiddenStates(t *testing.T) {
	baseModel := func(factor float32) *codec.Model {
		c := modeltest.New(t, modeltest.Keys{"architectures": []string{"LlamaModel"}})
		delete(c.Weights, model.HeadName)
		c.Weights["model.layers.1.mlp.down_proj.weight"].Scale(factor)
		return c.Open(t)
	}
	eval := &Evaluation{source: baseModel(1), Windows: [][]int32{modeltest.Tokens(1, 16, 40)}}
	for factor, fault := range map[float32]string{1.01: "", -3: "after layer 1"} {
		finding := modeltest.Must(eval.compareHidden(t.Context(), modeltest.Device(t), baseModel(factor), nil))(t)
		if !strings.Contains(finding.Fault, fault) || fault == "" && finding.Fault != "" {
			t.Errorf("a weight times %v: got %+v", factor, finding)
		}
	}
}
