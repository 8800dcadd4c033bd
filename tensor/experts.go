package tensor

import (
	"fmt"
	"slices"
)

// Expert maps rows [n, inputs] to [n, outputs].
type Expert = func(rows *Tensor) *Tensor

// Experts calls visit once for each of the wanted experts. An expert's weights need exist
// only during its visit, so a mixture can be far larger than the device.
type Experts func(wanted []int, visit func(index int, expert Expert))

// Grouped runs each active expert on its own share of rows, which Dispatch has ordered.
//
// The tape holds the rows and no weight: the backward pass asks for the experts again and
// recomputes one at a time. Variables inside an expert get their gradients then, provided that rows needs one.
//
// In a group, each expert runs only at its home, on the rows of all the members. Each call, forward or backward, then
// waits until every other member is in such a call too, or in ServeExperts.
func (r *Routing) Grouped(rows *Tensor, experts Experts) *Tensor {
	checkMatrix("Grouped", rows, len(r.choices))
	return rows.applyUnary("Grouped", func(tape *Tape) (*Tensor, gradientOf) {
		d, saved := rows.device, tape.Save(rows)
		result, _ := d.meetForExperts(expertCall{r, rows, nil}, experts)
		return result, func(grad *Tensor) *Tensor {
			rowsGrad, _ := d.meetForExperts(expertCall{r, saved, grad}, experts)
			return rowsGrad
		}
	})
}

// answer runs a call's experts on this device.
func (c expertCall) answer(d *Device, experts Experts) *Tensor {
	r := c.routing
	if r == nil {
		return nil
	}
	return r.assemble(d, experts, func(index int, expert Expert) *Tensor {
		if c.grad == nil {
			return expert(r.share(c.rows, index))
		}
		defer func(was bool) { d.recording = was }(d.recording)
		d.recording = true
		input := r.share(c.rows, index).Variable()
		expert(input).BackwardWith(r.share(c.grad, index))
		return input.Grad()
	})
}

func (r *Routing) share(rows *Tensor, expert int) *Tensor {
	return rows.Narrow(0, r.starts[expert], len(r.TokensOf(expert)))
}

// assemble stacks what compute makes of each active expert, and frees all else as it goes.
func (r *Routing) assemble(
	d *Device, experts Experts, compute func(index int, expert Expert) *Tensor,
) (result *Tensor) {
	owner, active := d.scope, r.Active()
	var visited []int
	experts(active, func(index int, expert Expert) {
		defer d.leave(d.enter())
		part := compute(index, expert)
		checkMatrix("Grouped", part, len(r.TokensOf(index)))
		if result == nil {
			result = d.empty(part.dtype, len(r.choices), part.shape[1]).moveTo(owner)
		}
		place := r.share(result, index)
		checkSameShape("Grouped", place, part)
		place.set(part)
		visited = append(visited, index)
	})
	if slices.Sort(visited); !slices.Equal(visited, active) {
		panic(misuse("Grouped", ErrArgument, "got experts %v in place of %v", visited, active))
	}
	return result
}

// Matrix is a linear layer's weight [outputs, inputs]: a *Tensor or a *PackedWeight.
type Matrix interface {
	applyTo(x *Tensor) *Tensor
}

func (t *Tensor) applyTo(x *Tensor) *Tensor       { return x.Linear(t) }
func (w *PackedWeight) applyTo(x *Tensor) *Tensor { return x.LinearPacked(w) }

// GroupedLinear multiplies each expert's rows by its weight. Weights may differ in format,
// may be nil for experts without tokens, and must outlive the backward pass.
func (r *Routing) GroupedLinear(rows *Tensor, weights []Matrix) *Tensor {
	r.checkWeights("GroupedLinear", weights)
	return r.Grouped(rows, func(wanted []int, visit func(int, Expert)) {
		for _, index := range wanted {
			visit(index, weights[index].applyTo)
		}
	})
}

// GroupedSwiGLU gives down(silu(gate(x)) * up(x)) for each expert's rows x, with weights as
// for GroupedLinear. Only one expert's inner activations exist at a time.
func (r *Routing) GroupedSwiGLU(rows *Tensor, gate, up, down []Matrix) *Tensor {
	r.checkWeights("GroupedSwiGLU", gate, up, down)
	return r.Grouped(rows, func(wanted []int, visit func(int, Expert)) {
		for _, index := range wanted {
			visit(index, func(x *Tensor) *Tensor {
				return down[index].applyTo(gate[index].applyTo(x).SwiGLU(up[index].applyTo(x)))
			})
		}
	})
}

func (r *Routing) checkWeights(op string, lists ...[]Matrix) {
	for _, weights := range lists {
		if experts := r.experts(); len(weights) != experts {
			panic(shapeError(op, fmt.Sprintf("a weight for each of %d experts", experts), []int{len(weights)}))
		}
		for _, index := range r.Active() {
			if weights[index] == nil {
				panic(misuse(op, ErrArgument, "expert %d has tokens but no weight", index))
			}
		}
	}
}
