package tensor_test

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

func TestChooseBreaksTiesLowAndSurvivesNaN(t *testing.T) {
	d := tensor.NewDevice(cpu.Default())
	defer d.Close()
	nan := float32(math.NaN())
	logits := tensor.FromSlice(d, []float32{0, 0, 0, 0, nan, nan, nan, nan, -9, -9, -8, -7}, 3, 4)
	// The bias makes every score negative, so a closed group must rank below zero and not at it.
	routing := tensor.RoutingRule{PerToken: 2, Sigmoid: true, Groups: 2, KeptGroups: 1}.Choose(logits,
		d.Full(tensor.F32, -1, 4))
	for token, want := range [][]int32{{0, 1}, {0, 1}, {3, 2}} {
		if got := routing.ExpertsOf(token); !slices.Equal(got, want) {
			t.Errorf("token %d goes to %v, want %v", token, got, want)
		}
	}
}

func TestRoutingMisuseIsAnError(t *testing.T) {
	d := tensor.NewDevice(cpu.Default())
	defer d.Close()
	routing := tensor.NewRouting([]int32{0, 2, 2, 1}, 2, 3)
	zeros := func(shape ...int) *tensor.Tensor { return d.Zeros(tensor.F32, shape...) }
	for name, test := range map[string]struct {
		run  func()
		want error
	}{
		"an expert out of range": {func() { tensor.NewRouting([]int32{3}, 1, 3) }, tensor.ErrArgument},
		"too many choices":       {func() { tensor.RoutingRule{PerToken: 4}.Choose(zeros(2, 3), nil) }, tensor.ErrArgument},
		"other tokens":           {func() { routing.Dispatch(zeros(3, 5)) }, tensor.ErrShape},
		"other weights":          {func() { routing.Combine(zeros(4, 5), zeros(4, 1)) }, tensor.ErrShape},
		"a weight missing":       {func() { routing.GroupedLinear(zeros(4, 5), make([]tensor.Matrix, 3)) }, tensor.ErrArgument},
		"uneven experts": {func() {
			routing.GroupedLinear(zeros(4, 5), []tensor.Matrix{zeros(2, 5), zeros(2, 5), zeros(3, 5)})
		}, tensor.ErrShape},
		"an expert not visited": {func() {
			routing.Grouped(zeros(4, 5), func(_ []int, visit func(int, tensor.Expert)) { visit(0, (*tensor.Tensor).Neg) })
		}, tensor.ErrArgument},
	} {
		if err := d.Scope(func() error { test.run(); return nil }); !errors.Is(err, test.want) || d.LiveBuffers() != 0 {
			t.Errorf("%s: got %v, with %d buffers left", name, err, d.LiveBuffers())
		}
	}
}
