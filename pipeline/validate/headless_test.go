package validate

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/tensor"
)

func TestAModelWithoutAHeadIsJudgedByItsHiddenStates(t *testing.T) {
	const down, norm = "model.layers.1.mlp.down_proj.weight", "model.norm.weight"
	for _, class := range []string{"LlamaModel", "LlamaForSequenceClassification", "LlamaForTokenClassification"} {
		scaled := func(name string, factor float32) *codec.Model {
			// Tied embeddings would give logits, but no such class computes them.
			c := modeltest.New(t, modeltest.Keys{"architectures": []string{class}, "tie_word_embeddings": true})
			c.Weights["score.weight"] = modeltest.Hashed("score.weight", 2, 32)
			c.Weights[name].Scale(factor)
			return c.Open(t)
		}
		source := scaled(down, 1)
		text := filepath.Join(t.TempDir(), "text.jsonl")
		line := modeltest.Must(json.Marshal(map[string]any{"input_ids": modeltest.Tokens(1, 16, 40)}))(t)
		if err := os.WriteFile(text, line, 0o644); err != nil {
			t.Fatal(err)
		}
		checks := job.Checks{Text: text, Samples: 1, SeqLen: 16}
		runner := Runner{Source: source, Checks: checks, Devices: tensor.Group{modeltest.Device(t)}}
		for fault, candidate := range map[string]*codec.Model{
			"": scaled(down, 1.01), "after layer 1": scaled(down, -3), "final hidden states": scaled(norm, 1.2),
		} {
			runner.Candidate = candidate
			task := job.CheckTask{Weights: modeltest.Must(new(Comparison).Finding())(t)}
			task.Forward = modeltest.Must(runner.Forward(t.Context()))(t)
			task.Gradient = modeltest.Must(runner.Gradient(t.Context()))(t)
			r := modeltest.Must(Judge(source, candidate, task, (*checkpoint.Config).Diff))(t)
			if r.Passed != (fault == "") || !strings.Contains(strings.Join(r.Failures, "\n"), fault) {
				t.Errorf("%s: want the fault %q, got %q", class, fault, r.Failures)
			}
			losses := r.GradientCheck.AdapterLoss
			if r.Forward != nil || !r.GradientCheck.Passed || losses[len(losses)-1] >= losses[0] {
				t.Errorf("%s: got the figures %+v and %+v", class, r.Forward, r.GradientCheck)
			}
		}
	}
}
