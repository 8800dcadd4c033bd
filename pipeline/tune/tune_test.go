package tune

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// The oracle is autograd on the same product, written with ordinary ops and the rounding held fixed.
func TestAMatrixHasTheGradientsOfItsDenseTwin(t *testing.T) {
	const outputs, groups, size = 6, 2, 8
	random, dev := rand.New(rand.NewPCG(1, 2)), modeltest.Device(t)
	err := dev.Scope(func() error {
		matrix := &Matrix{Format: round.Format{GroupSize: size, DType: tensor.F32}, Outputs: outputs}
		var levels []float32
		for range outputs * groups {
			zero := random.IntN(16)
			matrix.Steps, matrix.Zeros = append(matrix.Steps, 1/float32(int(1)<<random.IntN(4))), append(matrix.Zeros, byte(zero))
			for range size {
				code := random.IntN(16)
				levels, matrix.Unrounded = append(levels, float32(code-zero)), append(matrix.Unrounded,
					float32(code)+0.8*random.Float32()-0.4)
			}
		}
		m := newTrainedMatrix(&training{dev: dev}, matrix)
		inputs, slope := dev.Normal(random, tensor.BF16, 2, 3, groups*size).Cast(tensor.F32), dev.Normal(random, tensor.F32,
			2, 3, outputs)
		x, twinX, growth := inputs.Variable(), inputs.Variable(), dev.Zeros(tensor.F32, outputs, groups, 1).Variable()
		offset := dev.Zeros(tensor.F32, outputs, groups, size).Variable()
		weight := tensor.FromSlice(dev, levels, outputs, groups, size).Mul(m.start.Mul(growth.Exp())).Add(offset)
		got, want := m.Forward(x), twinX.Linear(weight.Reshape(outputs, -1))
		got.BackwardWith(slope)
		want.BackwardWith(slope)
		for name, pair := range map[string][2]*tensor.Tensor{
			"output": {got, want}, "input": {x.Grad(), twinX.Grad()}, "growth": {m.logGrowth.Grad(), growth.Grad()},
			"rounding": {m.unrounded.Grad(), offset.Grad()},
		} {
			if miss := pair[0].Sub(pair[1]).Abs().Max().Item(); !(miss < 1e-3) {
				t.Errorf("%s is off by %g", name, miss)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

// tuneGain trains a block that adds its normalized input, on targets that call for one gain in training and
// another when held out.
func tuneGain(t *testing.T, trained, heldOut float32) (gain float32, curve report.Tuning) {
	t.Helper()
	window := func(gain float32) Window {
		w := Window{make([]byte, 2), make([]byte, 2)}
		quant.Fast.Narrow(w.Input, []float32{1}, StateType)
		quant.Fast.Narrow(w.Target, []float32{1 + gain}, StateType)
		return w
	}
	data := &Data{Windows: 2, Length: 1, Hidden: 1, Scan: func(visit func(Window) error) error {
		if err := visit(window(trained)); err != nil {
			return err
		}
		return visit(window(heldOut))
	}}
	same := model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.Copy() })
	nothing := model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.MulScalar(0) })
	block := &model.Block{Sublayers: []model.Residual{
		{Norm: same, Branch: same, PostNorm: same}, {Norm: same, Branch: nothing, PostNorm: same},
	}}
	norm, dev := &Norm{Values: []float32{1}, DType: tensor.F32}, modeltest.Device(t)
	if err := dev.Scope(func() (err error) {
		curve, err = Block(t.Context(), dev, block,
			Task{Norms: []*Norm{norm}, Data: data, Steps: 400, Progress: func(_, _ int64) {}})
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return norm.Values[0], curve
}

func TestTheBestStateIsKept(t *testing.T) {
	if gain, curve := tuneGain(t, 2, 2); curve.KeptStep != 400 || gain < 1.1 {
		t.Errorf("where all agree, the gain is %g after %+v", gain, curve)
	}
	if gain, curve := tuneGain(t, 2, 1.0625); curve.KeptStep == 0 || curve.KeptStep == 400 ||
		math.Abs(float64(gain)-1.0625) > 0.012 {
		t.Errorf("where training overshoots, the gain is %g after %+v", gain, curve)
	}
	if gain, curve := tuneGain(t, 2, 0.5); curve.KeptStep != 0 || gain != 1 || len(curve.Points) != checks+1 {
		t.Errorf("where training only harms, the gain is %g after %+v", gain, curve)
	}
	gain, curve := tuneGain(t, float32(math.Inf(1)), 2)
	if want := []report.TuningPoint{{HeldOut: curve.Points[0].HeldOut}}; gain != 1 || !slices.Equal(curve.Points, want) {
		t.Errorf("where training diverges, the gain is %g after %+v", gain, curve)
	}
}
