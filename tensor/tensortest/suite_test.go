package tensortest_test

import (
	"math"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/tensor/tensortest"
)

func openCPU(testing.TB) tensor.Backend { return cpu.Default() }

func TestDefaultCPU(t *testing.T) {
	tensortest.Run(t, openCPU,
		tensortest.FakePacked(tensor.BF16, 37, 70), tensortest.FakePacked(tensor.F16, 5,
			131), tensortest.FakePacked(tensor.F32, 64, 64))
}

func TestCompare(t *testing.T) {
	nan, inf := math.NaN(), math.Inf(1)
	for _, c := range []struct {
		name      string
		got, want []float64
		passes    bool
	}{
		{"near", []float64{1.001, 0.001}, []float64{1, 0}, true},
		{"the same infinity", []float64{-inf, 1}, []float64{-inf, 1}, true},
		{"far", []float64{1, 1.1}, []float64{1, 1}, false},
		{"NaN result", []float64{1, nan}, []float64{1, 1}, false},
		{"NaN expected", []float64{1, 1}, []float64{1, nan}, false},
		{"NaN on both sides", []float64{nan}, []float64{nan}, false},
		{"infinite result", []float64{inf}, []float64{1}, false},
		{"infinity expected", []float64{1}, []float64{inf}, false},
		{"opposite infinities", []float64{-inf}, []float64{inf}, false},
		{"far beside an infinity", []float64{inf, 2}, []float64{inf, 1}, false},
		{"too short", []float64{1}, []float64{1, 1}, false},
		{"nothing", nil, nil, false},
	} {
		if err := tensortest.Compare(c.got, c.want, 0.01); (err == nil) != c.passes {
			t.Errorf("%s: got %v", c.name, err)
		}
	}
}
