package gradient

import (
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// meter counts the multiplications of matrix products at each precision.
type meter struct {
	tensor.Backend
	work map[tensor.Precision]int
}

func (m meter) MatMul(dst, a, b tensor.View, p tensor.Precision) {
	m.work[p] += dst.Shape[0] * dst.Shape[1] * dst.Shape[2] * a.Shape[2]
	m.Backend.MatMul(dst, a, b, p)
}

func (m meter) PackedMatMul(dst, x tensor.View, w tensor.Buffer, backward bool, p tensor.Precision) {
	m.work[p] += dst.Shape[0] * dst.Shape[1] * x.Shape[1]
	m.Backend.PackedMatMul(dst, x, w, backward, p)
}

func TestTheCheckCostsLessThanTheComparison(t *testing.T) {
	for name, keys := range map[string]Keys{
		"mostly blocks": {"num_hidden_layers": 4, "intermediate_size": 256},
		"mostly head":   {"num_hidden_layers": 1, "vocab_size": 2048},
	} {
		source, window := New(t, keys).Open(t), Tokens(1, 512, 40)
		candidate, backend := packed(t, source), meter{cpu.Default(), map[tensor.Precision]int{}}
		dev := tensor.NewDevice(backend)
		defer dev.Close()
		dev.SetPrecision(tensor.Fast)
		Must(Check(t.Context(), Must(model.OpenPair(dev, source, candidate))(t), window, 1, nil))(t)
		// An exact product takes twice as long as a rounded one.
		cost := 2*backend.work[tensor.Exact] + backend.work[tensor.Fast] + backend.work[tensor.Mixed]
		clear(backend.work)
		Must(forward.Compare(t.Context(), Must(model.OpenPair(dev, source, candidate))(t),
			slices.Repeat([][]int32{window}, 8), nil))(t)
		if share := float64(cost) / float64(backend.work[tensor.Fast]); !(share > 0 && share < 1) {
			t.Errorf("%s: the check costs %.2f of the comparison", name, share)
		}
	}
}

func TestDerivativesAreExactWhateverTheDevicesPrecision(t *testing.T) {
	source, window := OpenPath(t, sample), Tokens(1, 16, 2048)
	exact := Must(Check(t.Context(), Must(model.OpenPair(Device(t), source, source))(t), window, 1, nil))(t)
	if fast := check(t, source, source, window, 1); !slices.Equal(fast.Blocks, exact.Blocks) {
		t.Errorf("got %v under Fast, and %v under Exact", fast.Blocks, exact.Blocks)
	}
}

// wrongSoftmax spoils a kernel that only the loss's backward rule calls.
type wrongSoftmax struct{ *cpu.Backend }

func (b wrongSoftmax) Softmax(dst, x tensor.View) {
	b.Backend.Softmax(dst, x)
	b.Affine(dst, dst, 0.95, 0)
}

func TestAFaultInTheLossIsCaught(t *testing.T) {
	m, dev := OpenPath(t, sample), tensor.NewDevice(wrongSoftmax{cpu.Default()})
	defer dev.Close()
	result := Must(Check(t.Context(), Must(model.OpenPair(dev, m, m))(t), Tokens(1, 32, 2048), 1, nil))(t)
	if result.Passed || !strings.HasPrefix(result.Reason, "block 3, the head after it") {
		t.Errorf("got %+v", result)
	}
}
