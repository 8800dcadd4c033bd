package tensor_test

import (
	"errors"
	"io"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/tensor/tensortest"
)

func TestKeepOutlivesOneScope(t *testing.T) {
	d := newDevice(t)
	var kept *T
	var packed *tensor.PackedWeight
	scoped(t, d, func() {
		scoped(t, d, func() {
			kept = floats(d, 1, 2).Neg().Keep().Keep()
			packed = d.BorrowPacked(tensortest.FakePacked(tensor.F32, 2, 2)).Keep()
		})
		expectBuffers(t, "after the inner scope", d, 2)
		expect(t, "the kept tensor", kept, []int{2}, -1, -2)
		packed.Free()
		expectBuffers(t, "after Free", d, 1)
	})
	expectBuffers(t, "after the outer scope", d, 0)
	if d.PeakBytes() != 16 {
		t.Errorf("peak of %d bytes, want two tensors of 8", d.PeakBytes())
	}
}

func TestScopeFreesHoweverItEnds(t *testing.T) {
	d := newDevice(t)
	err := d.Scope(func() error {
		floats(d, 1)
		return io.EOF
	})
	if !errors.Is(err, io.EOF) {
		t.Errorf("got %v, want the body's error", err)
	}
	defer func() {
		if cause := recover(); cause != io.EOF { //nolint:errorlint // the very value must come through
			t.Errorf("recovered %v, want the foreign panic", cause)
		}
		expectBuffers(t, "after an error and a panic", d, 0)
	}()
	_ = attempt(d, func() {
		floats(d, 1)
		panic(io.EOF)
	})
}

func TestViewsAndTapesHoldStorage(t *testing.T) {
	d := newDevice(t)
	source := counting(d, 3)
	view := source.Narrow(0, 1, 2)
	x := view.Variable()
	cube := x.Mul(x).Mul(view)
	source.Free()
	source.Free()
	view.Free()
	cube.Sum().Backward()
	expect(t, "the gradient", x.Grad(), []int{2}, 2, 8)
}

func TestTapeIsFreedAsBackwardGoesOrWhenAbandoned(t *testing.T) {
	const depth, size = 30, 4 * 1000
	d := newDevice(t)
	x := d.Zeros(tensor.F32, 1000).Variable()
	var liveAtTheEnd, atRest int
	chain := func() (loss *T) {
		atRest = d.LiveBytes()
		scoped(t, d, func() {
			y := tensor.Apply("Probe", []*T{x}, func(*tensor.Tape) (*T, tensor.Rule) {
				return x, func(grad *T) []*T {
					liveAtTheEnd = d.LiveBytes()
					return []*T{grad}
				}
			})
			for range depth {
				y = y.Tanh()
			}
			loss = y.Sum().Keep()
		})
		if held := d.LiveBytes() - atRest; held != depth*size+4 {
			t.Errorf("the tape holds %d bytes, want one result per op", held)
		}
		return loss
	}
	chain().Free()
	if d.LiveBytes() != atRest {
		t.Errorf("an abandoned tape left %d bytes", d.LiveBytes()-atRest)
	}
	chain().Backward()
	if liveAtTheEnd-atRest > 2*size {
		t.Errorf("%d bytes were still held at the last rule", liveAtTheEnd-atRest)
	}
}

// peakOf is the most memory that body holds at once.
func peakOf(t *testing.T, d *tensor.Device, body func()) int {
	before := d.LiveBytes()
	d.ResetPeak()
	scoped(t, d, body)
	return d.PeakBytes() - before
}

func TestAttentionMemoryIsLinearInTokens(t *testing.T) {
	d := newDevice(t)
	peak := func(tokens int) int {
		x := d.Normal(seeded(1), tensor.F32, 1, tokens, 2, 4).Variable()
		return peakOf(t, d, func() { tensor.Attention(x, x, x, tensor.AttentionOptions{}).Sum().Backward() })
	}
	short, long := peak(512), peak(2048)
	if scoreMatrices := 2 * 2048 * 2048 * 4; long > 4*short || long > scoreMatrices/8 {
		t.Errorf("peaks of %d and %d bytes for 512 and 2048 tokens", short, long)
	}
}

func TestLinearsMakeNoCopyOfTheirWeight(t *testing.T) {
	const width = 256
	d := newDevice(t)
	x, dense := d.Normal(seeded(1), tensor.F32, 2, width).Variable(), d.Normal(seeded(2), tensor.BF16, width, width)
	for name, forward := range map[string]func() *T{
		"Linear": func() *T { return x.Linear(dense) },
		"LinearPacked": func() *T {
			packed := d.BorrowPacked(tensortest.FakePacked(tensor.BF16, width, width))
			defer packed.Free()
			return x.LinearPacked(packed)
		},
	} {
		if peak := peakOf(t, d, func() { forward().Sum().Backward() }); peak > width*width/4 {
			t.Errorf("%s peaked at %d bytes", name, peak)
		}
	}
}

func TestRowMeasuresNeedNoCopyOfTheLogits(t *testing.T) {
	const rows, classes = 4, 5000
	d := newDevice(t)
	p, q := d.Normal(seeded(1), tensor.F32, rows, classes), d.Normal(seeded(2), tensor.F32, rows, classes)
	buffers := d.LiveBuffers()
	peak := peakOf(t, d, func() {
		source, candidate := p.Categorical(), q.Categorical()
		source.KL(candidate).Free()
		source.Free()
		candidate.Free()
		expectBuffers(t, "after Free", d, buffers)
		q.Categorical().NLL(p.ArgMax(-1))
	})
	if peak > classes {
		t.Errorf("peaked at %d bytes", peak)
	}
}

// rationed refuses allocations once its allowance is spent.
type rationed struct {
	tensor.Backend
	allowance int
}

var errFull = errors.New("out of memory")

func (r *rationed) Alloc(size int) (tensor.Buffer, error) {
	if r.allowance--; r.allowance < 0 {
		return nil, errFull
	}
	return r.Backend.Alloc(size)
}

func TestNothingLeaksWhicheverAllocationFails(t *testing.T) {
	backend := &rationed{Backend: cpu.Default()}
	d := tensor.NewDevice(backend)
	defer d.Close()
	for _, c := range tensortest.Cases(seeded(1)) {
		for allowance, err := 0, errFull; err != nil; allowance++ {
			backend.allowance = allowance
			err = attempt(d, func() {
				var in []*T
				for _, shape := range c.Shapes {
					in = append(in, d.Full(tensor.F32, 1, shape...).Variable())
				}
				c.Op(in).Sum().Backward()
				tensor.NewAdamW(in...).Step()
			})
			if err != nil && !errors.Is(err, errFull) || d.LiveBuffers() != 0 {
				t.Fatalf("%s with %d allocations: %v, and %d buffers left", c.Name, allowance, err, d.LiveBuffers())
			}
		}
	}
}
