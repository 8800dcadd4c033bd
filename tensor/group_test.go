package tensor_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/tensortest"
)

func newGroup(t *testing.T, size int) (group tensor.Group) {
	for range size {
		group = append(group, newDevice(t))
	}
	return group
}

// together runs body on every member, and checks that nothing is left on any.
func together(t *testing.T, group tensor.Group, body func(d *tensor.Device)) error {
	t.Helper()
	err := group.Run(func(d *tensor.Device) error { return attempt(d, func() { body(d) }) })
	for _, d := range group {
		expectBuffers(t, "after the run", d, 0)
	}
	return err
}

func TestCollectivesAddInTheOrderOfTheRanks(t *testing.T) {
	// Only from left to right do these F32s add up to 1.
	terms := []float32{1e8, 1, -1e8, 1}
	err := together(t, newGroup(t, len(terms)), func(d *tensor.Device) {
		term := floats(d, terms[d.Rank()])
		expect(t, "AllReduce", d.AllReduce(term), []int{1}, 1)
		if sum := d.Reduce(term, 2); d.Rank() == 2 {
			expect(t, "Reduce", sum, []int{1}, 1)
		} else if sum != nil {
			t.Errorf("rank %d got a sum that was for rank 2", d.Rank())
		}
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestMembersMayHaveNoRows(t *testing.T) {
	err := together(t, newGroup(t, 3), func(d *tensor.Device) {
		rows := []*T{counting(d, 3, 1), nil, floats(d, 7).Unsqueeze(0)}[d.Rank()]
		expect(t, "AllGather", d.AllGather(rows), []int{4, 1}, 0, 1, 2, 7)
		expect(t, "Broadcast", d.Broadcast(rows, 2), []int{1, 1}, 7)
		got, counts := d.AllToAll(rows, [][]int{{1, 2, 0}, {0, 0, 0}, {0, 1, 0}}[d.Rank()])
		if want := [][]int{{1, 0, 0}, {2, 0, 1}, {0, 0, 0}}[d.Rank()]; !slices.Equal(counts, want) {
			t.Errorf("rank %d received %v rows, want %v", d.Rank(), counts, want)
		}
		if d.Rank() == 1 {
			expect(t, "AllToAll", got, []int{3, 1}, 1, 2, 7)
		} else if (got == nil) != (d.Rank() == 2) {
			t.Errorf("rank %d received %v", d.Rank(), got)
		}
	})
	if err != nil {
		t.Fatal(err)
	}
}

// collective is one call on a member, and its twin: what that member gets, computed on one device from all the inputs.
type collective struct {
	rows []int
	call func(d *tensor.Device, x *T) *T
	twin func(inputs []*T, rank int) *T
}

func randomCollectives(random *rand.Rand, size int) map[string]collective {
	root, equal := random.IntN(size), slices.Repeat([]int{1 + random.IntN(4)}, size)
	counts, dealt := make([][]int, size), make([]int, size)
	for from := range counts {
		for to := range size {
			count := random.IntN(3)
			if to == (from+1)%size {
				count++
			}
			counts[from], dealt[from] = append(counts[from], count), dealt[from]+count
		}
	}
	return map[string]collective{
		"AllReduce": {equal, (*tensor.Device).AllReduce, func(inputs []*T, _ int) *T {
			return tensor.Cat(0, inputs...).Reshape(size, equal[0], -1).Sum(0)
		}},
		"Broadcast": {
			equal, func(d *tensor.Device, x *T) *T { return d.Broadcast(x, root) },
			func(inputs []*T, rank int) *T { return inputs[root].Add(inputs[rank].MulScalar(0)) },
		},
		"AllGather": {dealt, (*tensor.Device).AllGather, func(inputs []*T, _ int) *T { return tensor.Cat(0, inputs...) }},
		"AllToAll": {dealt, func(d *tensor.Device, x *T) *T {
			rows, _ := d.AllToAll(x, counts[d.Rank()])
			return rows
		}, func(inputs []*T, rank int) *T {
			var parts []*T
			for from, input := range inputs {
				first := 0
				for _, count := range counts[from][:rank] {
					first += count
				}
				if count := counts[from][rank]; count > 0 {
					parts = append(parts, input.Narrow(0, first, count))
				}
			}
			return tensor.Cat(0, parts...)
		}},
	}
}

func TestCollectivesAndTheirGradientsMatchOneDevice(t *testing.T) {
	for seed := range uint64(20) {
		size := 1 + int(seed%4)
		for name, c := range randomCollectives(seeded(seed), size) {
			// The inputs are transposed, so that none is contiguous.
			inputOf := func(d *tensor.Device, rank int) *T {
				return d.Normal(seeded(seed+uint64(rank)), tensor.F64, 3, c.rows[rank]).Transpose(0, 1).Variable()
			}
			backward := func(y *T, rank int) { y.MulScalar(float64(1 + rank)).Sin().Sum().Backward() }
			values, gradients := make([][]float64, size), make([][]float64, size)
			err := together(t, newGroup(t, size), func(d *tensor.Device) {
				x := inputOf(d, d.Rank())
				y := c.call(d, x)
				backward(y, d.Rank())
				values[d.Rank()], gradients[d.Rank()] = y.Float64s(), x.Grad().Float64s()
			})
			if err != nil {
				t.Fatal(name, err)
			}
			d := newDevice(t)
			var inputs []*T
			for rank := range size {
				inputs = append(inputs, inputOf(d, rank))
			}
			for rank := range size {
				y := c.twin(inputs, rank)
				backward(y, rank)
				err = errors.Join(err, tensortest.Compare(values[rank], y.Float64s(), 1e-12))
			}
			for rank, x := range inputs {
				err = errors.Join(err, tensortest.Compare(gradients[rank], x.Grad().Float64s(), 1e-12))
			}
			if err != nil {
				t.Errorf("%s among %d, seed %d: %v", name, size, seed, err)
			}
		}
	}
}

func TestALargeSumIsTakenInPieces(t *testing.T) {
	const elements = 1<<24 + 5
	group := newGroup(t, 2)
	err := together(t, group, func(d *tensor.Device) {
		term := d.Full(tensor.BF16, float64(1+d.Rank()), elements-1).Pad(0, 0, 1)
		if sum := d.Reduce(term, 0); sum != nil {
			expect(t, "the end of the sum", sum.Narrow(0, elements-7, 7), []int{7}, 3, 3, 3, 3, 3, 3, 0)
		}
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestAMemberThatFailsStopsTheOthers(t *testing.T) {
	for failing := range 3 {
		for step := range 3 {
			err := together(t, newGroup(t, 3), func(d *tensor.Device) {
				x := floats(d, 1, 2)
				for i := range 3 {
					if d.Rank() == failing && i == step {
						x = x.IndexSelect(0, tensor.FromSlice(d, []int32{0, 2})) // which shows only at the next read
					}
					x = d.AllReduce(x)
				}
				t.Errorf("rank %d finished", d.Rank())
			})
			if err == nil || errors.Is(err, tensor.ErrMemberLeft) {
				t.Errorf("rank %d failed at step %d, and the error is %v", failing, step, err)
			}
		}
	}
}

func TestMembersOutOfStepGetAnError(t *testing.T) {
	for name, test := range map[string]struct {
		odd  func(d *tensor.Device, x *T)
		want error
	}{
		"returns early":      {func(*tensor.Device, *T) {}, tensor.ErrMemberLeft},
		"another collective": {func(d *tensor.Device, x *T) { d.AllGather(x) }, tensor.ErrArgument},
		"another shape":      {func(d *tensor.Device, x *T) { d.AllReduce(x.Pad(0, 1, 0)) }, tensor.ErrShape},
		"another dtype":      {func(d *tensor.Device, x *T) { d.AllReduce(x.Cast(tensor.BF16)) }, tensor.ErrDType},
		"wrong counts":       {func(d *tensor.Device, x *T) { d.AllToAll(x, []int{1, 1, 1}) }, tensor.ErrArgument},
		"no such root":       {func(d *tensor.Device, x *T) { d.Broadcast(x, 3) }, tensor.ErrArgument},
	} {
		err := together(t, newGroup(t, 3), func(d *tensor.Device) {
			if x := floats(d, 1, 2); d.Rank() == 1 {
				test.odd(d, x)
			} else {
				d.AllReduce(x)
			}
		})
		if !errors.Is(err, test.want) {
			t.Errorf("%s: got %v, want %v", name, err, test.want)
		}
	}
}

func TestAMembersPanicReachesTheCaller(t *testing.T) {
	for failing := range 2 {
		func() {
			defer func() {
				if cause := recover(); cause != "a bug" {
					t.Errorf("rank %d panicked, and the caller recovered %v", failing, cause)
				}
			}()
			_ = together(t, newGroup(t, 2), func(d *tensor.Device) {
				if d.Rank() == failing {
					panic("a bug")
				}
				tensor.AllGatherValue(d, 1)
			})
		}()
	}
}

func TestAMemberCanWorkAloneForAWhile(t *testing.T) {
	err := together(t, newGroup(t, 2), func(d *tensor.Device) {
		rank := d.Rank()
		err := tensor.Group{d}.Run(func(d *tensor.Device) error {
			expect(t, "the sum of one", d.AllReduce(floats(d, float32(rank))), []int{1}, float64(rank))
			return nil
		})
		if ranks := tensor.AllGatherValue(d, rank); err != nil || !slices.Equal(ranks, []int{0, 1}) {
			t.Errorf("back in the group: %v, %v", ranks, err)
		}
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestSpreadExpertsComputeAsOnOneDevice(t *testing.T) {
	const width = 4
	for seed := range uint64(12) {
		size, count := 2+int(seed%3), 2+int(seed%5)
		// Members have from 0 to 2 batches, of which only some go backward.
		run := func(d *tensor.Device, rank int) (results []float64) {
			experts := func(wanted []int, visit func(int, tensor.Expert)) {
				for _, index := range wanted {
					if home := tensor.HomeOf(index, count, d.GroupSize()); home != d.Rank() {
						t.Errorf("rank %d ran expert %d, whose home is %d", d.Rank(), index, home)
					}
					weight := d.Normal(seeded(uint64(index)), tensor.F64, width, width)
					visit(index, func(x *T) *T { return x.Linear(weight).Tanh() })
				}
			}
			random := rand.New(rand.NewPCG(seed, uint64(rank)))
			for range random.IntN(3) {
				x := d.Normal(random, tensor.F64, 1+random.IntN(6), width).Variable()
				routing := tensor.RoutingRule{PerToken: 2}.Choose(d.Normal(random, tensor.F64, x.Dim(0), count), nil)
				y := routing.Grouped(routing.Dispatch(x), experts)
				if results = append(results, y.Float64s()...); random.IntN(2) == 0 {
					y.Sin().Sum().Backward()
					results = append(results, x.Grad().Float64s()...)
				}
			}
			d.ServeExperts(experts)
			return results
		}
		got := make([][]float64, size)
		if err := together(t, newGroup(t, size), func(d *tensor.Device) { got[d.Rank()] = run(d, d.Rank()) }); err != nil {
			t.Fatal(err)
		}
		for rank := range size {
			want := run(newDevice(t), rank)
			if len(want) == 0 && len(got[rank]) == 0 {
				continue // it had no batch, and only served the others
			}
			if err := tensortest.Compare(got[rank], want, 1e-12); err != nil {
				t.Errorf("seed %d, rank %d: %v", seed, rank, err)
			}
		}
	}
}
