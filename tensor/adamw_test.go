package tensor_test

import (
	"encoding/json"
	"math"
	"os"
	"testing"

	"github.com/requant-project/requant/tensor"
)

// The golden comes from peers/goldens/adamw.py.
func TestAdamWFollowsPyTorch(t *testing.T) {
	var golden struct {
		Steps                    int
		Start, Curvature, Target []float32
		Runs                     []struct {
			Settings json.RawMessage
			End      []float64
		}
	}
	text, err := os.ReadFile("testdata/adamw.json")
	if err == nil {
		err = json.Unmarshal(text, &golden)
	}
	if err != nil || len(golden.Runs) == 0 {
		t.Fatalf("no runs in the golden: %v", err)
	}
	d := newDevice(t)
	curvature, target := floats(d, golden.Curvature...), floats(d, golden.Target...)
	for _, run := range golden.Runs {
		weight := floats(d, golden.Start...).Variable()
		optimizer := tensor.NewAdamW(weight)
		if err := json.Unmarshal(run.Settings, optimizer); err != nil {
			t.Fatal(err)
		}
		for step := range golden.Steps {
			scoped(t, d, func() {
				optimizer.ZeroGrad()
				miss := weight.Mul(curvature).Sub(target.MulScalar(math.Cos(0.3 * float64(step))))
				miss.Mul(miss).Sum().Backward()
				optimizer.Step()
			})
		}
		for i, got := range weight.Float64s() {
			if near := math.Abs(got-run.End[i]) <= 1e-6; !near {
				t.Errorf("settings %s: element %d is %.9g, want %.9g", run.Settings, i, got, run.End[i])
			}
		}
	}
}

func TestAdamWChangesOnlyVariablesWithGradients(t *testing.T) {
	d := newDevice(t)
	host := []byte{0x80, 0x3f}
	shared := floats(d, 1)
	borrowed, repeated, idle := d.Borrow(host, tensor.BF16, 1).Variable(), shared.Broadcast(2).Variable(), shared.Variable()
	optimizer := tensor.NewAdamW(borrowed, repeated, idle)
	optimizer.LearningRate, optimizer.WeightDecay = 0.25, 0
	borrowed.Backward()
	repeated.BackwardWith(floats(d, 3, -3))
	pending := repeated.Mul(repeated).Sum()
	optimizer.Step()

	// A first step moves each element by the learning rate, against its gradient.
	expect(t, "the borrowed variable", borrowed, []int{1}, 0.75)
	expect(t, "the broadcast variable", repeated, []int{2}, 0.75, 1.25)
	expect(t, "the variable without a gradient", idle, []int{1}, 1)
	expect(t, "the variables' source", shared, []int{1}, 1)
	expect(t, "the borrowed bytes", d.Borrow(host, tensor.BF16, 1), []int{1}, 1)
	optimizer.ZeroGrad()
	pending.Backward()
	expect(t, "a gradient recorded before the step", repeated.Grad(), []int{2}, 2, 2)

	if peak := peakOf(t, d, optimizer.Step); peak != 0 {
		t.Errorf("a step on an unshared variable allocated %d bytes", peak)
	}
	idle.Backward()
	optimizer.Step()
	expect(t, "a variable's own first step", idle, []int{1}, 0.75)
	buffers := d.LiveBuffers()
	optimizer.Free()
	expectBuffers(t, "after Free", d, buffers-2*3)
}
