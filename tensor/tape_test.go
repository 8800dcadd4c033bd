package tensor_test

import (
	"slices"
	"sync"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

func TestWhatIsRecorded(t *testing.T) {
	d := newDevice(t)
	constant := floats(d, 1, 2)
	variable := constant.Variable()
	var unrecorded *T
	d.NoGrad(func() {
		d.NoGrad(func() {})
		unrecorded = variable.Exp()
	})
	if attempt(d, func() { d.NoGrad(func() { constant.Item() }) }) == nil {
		t.Fatal("Item of two elements did not fail")
	}
	for _, c := range []struct {
		name string
		got  *T
		want bool
	}{
		{"a variable", variable, true},
		{"its source", constant, false},
		{"an op on constants", constant.Exp(), false},
		{"an op on a variable, after NoGrad has panicked", constant.Mul(variable), true},
		{"a cast to floats", variable.Cast(tensor.BF16), true},
		{"an op under NoGrad", unrecorded, false},
		{"a detached variable", variable.Detach(), false},
		{"a cast to integers", variable.Cast(tensor.I32), false},
		{"a comparison", variable.Less(constant), false},
		{"ArgMax", variable.ArgMax(0), false},
	} {
		if c.got.NeedsGrad() != c.want {
			t.Errorf("%s: NeedsGrad is %v", c.name, !c.want)
		}
	}
}

func TestGradientsGatherUntilZeroed(t *testing.T) {
	d := newDevice(t)
	x, y, seed := floats(d, 1, 2).Variable(), floats(d, 3, 4).Variable(), floats(d, 1, 10)
	if x.Grad() != nil {
		t.Error("a new variable has a gradient")
	}
	// Add hands both inputs the seed's own storage, which later sums must not write to.
	x.Add(y).BackwardWith(seed)
	first := x.Grad()
	x.Mul(y.Detach()).BackwardWith(seed)
	x.BackwardWith(seed)
	expect(t, "x's gradient", x.Grad(), []int{2}, 5, 60)
	for name, unchanged := range map[string]*T{"y's gradient": y.Grad(), "the seed": seed, "an earlier gradient": first} {
		expect(t, name, unchanged, []int{2}, 1, 10)
	}
	if x.ZeroGrad(); x.Grad() != nil {
		t.Error("a gradient outlived ZeroGrad")
	}
}

// precisionSpy notes the precision of each product.
type precisionSpy struct {
	tensor.Backend
	seen []tensor.Precision
}

func (s *precisionSpy) MatMul(dst, a, b tensor.View, p tensor.Precision) {
	s.seen = append(s.seen, p)
	s.Backend.MatMul(dst, a, b, p)
}

func TestBackwardUsesThePrecisionInForce(t *testing.T) {
	spy := &precisionSpy{Backend: cpu.Default()}
	d := tensor.NewDevice(spy)
	defer d.Close()
	loss := counting(d, 2, 2).Variable().Linear(counting(d, 2, 2)).Sum()
	d.SetPrecision(tensor.Fast)
	loss.Backward()
	if want := []tensor.Precision{tensor.Exact, tensor.Mixed}; !slices.Equal(spy.seen, want) || d.Precision() != tensor.Fast {
		t.Errorf("products ran at %v, want %v", spy.seen, want)
	}
}

func TestConcurrentDevicesKeepTheirOwnSwitch(t *testing.T) {
	var jobs, switchedOff sync.WaitGroup
	finished := make(chan struct{})
	for range 2 {
		d := newDevice(t)
		switchedOff.Add(1)
		jobs.Go(func() {
			d.NoGrad(func() {
				switchedOff.Done()
				for running := true; running; {
					if err := attempt(d, func() { running = !floats(d, 1).Variable().Exp().NeedsGrad() }); err != nil || !running {
						t.Errorf("recorded under NoGrad, or failed: %v", err)
						return
					}
					select {
					case <-finished:
						running = false
					default:
					}
				}
			})
		})
	}
	defer jobs.Wait()
	defer close(finished)
	switchedOff.Wait()
	d := newDevice(t)
	x := floats(d, 3).Variable()
	for range 200 {
		scoped(t, d, func() { x.Mul(x).Backward() })
	}
	expect(t, "the gradient", x.Grad(), []int{1}, 200*6)
}
