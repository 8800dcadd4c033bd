package model_test

import (
	"encoding/json"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/tensor"
)

// golden is what transformers computes on a model, as peers/goldens/llama.py records it.
type golden struct {
	Config         Keys      `json:"config"`
	Tokens         []int32   `json:"tokens"`
	LastLogits     []float32 `json:"last_logits"`
	Loss           float32   `json:"loss"`
	GradientProbes []float32 `json:"gradient_probes"`
}

func eachGolden(t *testing.T, test func(*testing.T, golden)) {
	var goldens map[string]golden
	for _, path := range Must(filepath.Glob("testdata/goldens/*.json"))(t) {
		if err := json.Unmarshal(Must(os.ReadFile(path))(t), &goldens); err != nil {
			t.Fatal(err)
		}
	}
	if len(goldens) == 0 {
		t.Fatal("no goldens")
	}
	for name, g := range goldens {
		t.Run(name, func(t *testing.T) { test(t, g) })
	}
}

func TestLogitsMatchTransformers(t *testing.T) {
	eachGolden(t, func(t *testing.T, g golden) {
		all := logits(t, New(t, g.Config).Open(t), g.Tokens)
		requireClose(t, "logits", all[len(all)-len(g.LastLogits):], g.LastLogits, 1e-5)
	})
}

func TestGradientsMatchTransformers(t *testing.T) {
	eachGolden(t, func(t *testing.T, g golden) {
		withStored(t, New(t, g.Config).Open(t), func(stored *model.Stored) {
			variables, predicted := Must(stored.Variables())(t), len(g.Tokens)-1
			tokens := tensor.FromSlice(stored.Device, g.Tokens, 1, len(g.Tokens))
			loss := stored.Logits(variables, tokens).Narrow(1, 0, predicted).CrossEntropy(tokens.Narrow(1, 1, predicted))
			loss.Backward()
			var probes []float32
			gradients := variables.Gradients()
			for _, name := range slices.Sorted(maps.Keys(variables)) {
				gradient := gradients[name]
				probe := tensor.FromSlice(stored.Device, Hashed("probe", gradient.Shape()...).Values, gradient.Shape()...)
				probes = append(probes, float32(gradient.Mul(probe).Sum().Item()))
			}
			requireClose(t, "loss", loss.Float32s(), []float32{g.Loss}, 1e-5)
			requireClose(t, "gradients", probes, g.GradientProbes, 2e-5)
		})
	})
}

func withStored(t *testing.T, m *codec.Model, body func(*model.Stored)) {
	t.Helper()
	dev := Device(t)
	if err := dev.Scope(func() error { body(Must(model.Open(dev, m))(t)); return nil }); err != nil {
		t.Fatal(err)
	}
}

func logits(t *testing.T, m *codec.Model, windows ...[]int32) (values []float32) {
	t.Helper()
	withStored(t, m, func(stored *model.Stored) {
		hidden := Must(stored.Run(t.Context(), windows...))(t)
		if err := stored.WithHead(func(head *model.Head) error {
			values = head.Forward(hidden).Float32s()
			return nil
		}); err != nil {
			t.Fatal(err)
		}
	})
	return values
}

// requireClose takes its tolerance as a share of the largest wanted value.
func requireClose(t *testing.T, what string, got, want []float32, tolerance float64) {
	t.Helper()
	if len(got) != len(want) || len(want) == 0 {
		t.Fatalf("%s: got %d values, want %d", what, len(got), len(want))
	}
	limit := tolerance * float64(max(slices.Max(want), -slices.Min(want)))
	for i := range want {
		if !(math.Abs(float64(got[i]-want[i])) <= limit) {
			t.Fatalf("%s[%d] = %v, want %v within %.2g", what, i, got[i], want[i], limit)
		}
	}
}
