package tensor_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/tensor/tensortest"
)

type T = tensor.Tensor

func newDevice(t *testing.T) *tensor.Device {
	d := tensor.NewDevice(cpu.Default())
	t.Cleanup(func() {
		if err := d.Close(); err != nil || d.LiveBuffers() != 0 || d.LiveBytes() != 0 {
			t.Errorf("Close: %v, with %d buffers of %d bytes left", err, d.LiveBuffers(), d.LiveBytes())
		}
	})
	return d
}

func seeded(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 0)) }

// scoped runs body in a scope that must not fail.
func scoped(t *testing.T, d *tensor.Device, body func()) {
	t.Helper()
	if err := attempt(d, body); err != nil {
		t.Fatal(err)
	}
}

func attempt(d *tensor.Device, body func()) error {
	return d.Scope(func() error {
		body()
		return nil
	})
}

// counting holds 0, 1, 2, ... in row-major order.
func counting(d *tensor.Device, shape ...int) *T {
	length := 1
	for _, n := range shape {
		length *= n
	}
	values := make([]float32, length)
	for i := range values {
		values[i] = float32(i)
	}
	return tensor.FromSlice(d, values, shape...)
}

func floats(d *tensor.Device, values ...float32) *T { return tensor.FromSlice(d, values) }

func expect(t *testing.T, what string, got *T, shape []int, want ...float64) {
	t.Helper()
	if !slices.Equal(got.Shape(), shape) {
		t.Errorf("%s is %v, want shape %v", what, got, shape)
	} else if err := tensortest.Compare(got.Float64s(), want, 1e-6); err != nil {
		t.Errorf("%s = %v: %v", what, got.Float64s(), err)
	}
}

func expectBuffers(t *testing.T, when string, d *tensor.Device, want int) {
	t.Helper()
	if d.LiveBuffers() != want {
		t.Errorf("%s: %d live buffers, want %d", when, d.LiveBuffers(), want)
	}
}
