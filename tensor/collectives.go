package tensor

import (
	"fmt"
	"slices"
)

// Collectives add and concatenate in the order of the ranks, so their results never depend on timing. Their gradients
// are those of the sum of all the members' losses, and their backward rules are collectives too.

// AllReduce returns the sum of every member's t.
func (d *Device) AllReduce(t *Tensor) *Tensor {
	const op = "AllReduce"
	checkFloat(op, t)
	return t.applyUnary(op, func(*Tape) (*Tensor, gradientOf) {
		return d.send(op, d.toAll(t), d.sumOffers), d.AllReduce
	})
}

// Reduce is AllReduce for a constant whose sum only the root needs. The other members get nil.
func (d *Device) Reduce(t *Tensor, root int) *Tensor {
	const op = "Reduce"
	checkFloat(op, t)
	checkConstant(op, "the term", t)
	d.checkRoot(op, root)
	parts := make([]*Tensor, d.GroupSize())
	parts[root] = t
	return d.send(op, parts, d.sumOffers)
}

// Broadcast returns the root's t. The other members may pass nil, unless the root's t needs gradients.
func (d *Device) Broadcast(t *Tensor, root int) *Tensor {
	const op = "Broadcast"
	d.checkRoot(op, root)
	parts := make([]*Tensor, d.GroupSize())
	if d.Rank() == root {
		checkLive(op, t)
		parts = d.toAll(t)
	}
	if t == nil {
		return d.send(op, parts, d.catOffers)
	}
	return t.applyUnary(op, func(*Tape) (*Tensor, gradientOf) {
		return d.send(op, parts, d.catOffers), func(grad *Tensor) *Tensor {
			if sum := d.Reduce(grad, root); sum != nil {
				return sum
			}
			return t.zerosLike()
		}
	})
}

// AllGather concatenates every member's t along axis 0, on which their lengths may differ.
// A member without rows passes nil, and the result is nil if all do.
func (d *Device) AllGather(t *Tensor) *Tensor {
	const op = "AllGather"
	var counts []int
	gather := func() *Tensor {
		return d.send(op, d.toAll(t), func(op string, offers []offer) *Tensor {
			counts = rowsOf(offers)
			return d.catOffers(op, offers)
		})
	}
	if t == nil {
		return gather()
	}
	checkLive(op, t)
	t.axis(op, 0)
	return t.applyUnary(op, func(*Tape) (*Tensor, gradientOf) {
		return gather(), func(grad *Tensor) *Tensor { return d.send(op, d.splitRows(op, grad, counts), d.sumOffers) }
	})
}

// AllToAll sends the first counts[0] rows of t to rank 0, the next counts[1] to rank 1, and so on. It returns the rows
// that came here, and how many from each member. nil stands for no rows. Where t needs gradients, some must come.
func (d *Device) AllToAll(t *Tensor, counts []int) (rows *Tensor, received []int) {
	const op = "AllToAll"
	swap := func() *Tensor {
		return d.send(op, d.splitRows(op, t, counts), func(op string, offers []offer) *Tensor {
			received = rowsOf(offers)
			return d.catOffers(op, offers)
		})
	}
	if t == nil || !d.recording || !t.NeedsGrad() {
		defer d.leave(d.enter())
		if rows = swap(); rows != nil {
			rows.Keep()
		}
		return rows, received
	}
	rows = t.applyUnary(op, func(*Tape) (*Tensor, gradientOf) {
		result := swap()
		if result == nil {
			panic(misuse(op, ErrGradient, "no rows came to rank %d, so it could not go backward", d.Rank()))
		}
		return result, func(grad *Tensor) *Tensor {
			returned, _ := d.AllToAll(grad, received)
			return returned
		}
	})
	return rows, slices.Clone(received)
}

func (d *Device) checkRoot(op string, root int) {
	if root < 0 || root >= d.GroupSize() {
		panic(misuse(op, ErrArgument, "a group of %d has no rank %d", d.GroupSize(), root))
	}
}

func (d *Device) toAll(t *Tensor) []*Tensor { return slices.Repeat([]*Tensor{t}, d.GroupSize()) }

// splitRows cuts t into a run of rows for each member, which is nil if it is empty.
func (d *Device) splitRows(op string, t *Tensor, counts []int) []*Tensor {
	rows := 0
	if t != nil {
		rows = t.Dim(0)
	}
	if len(counts) != d.GroupSize() || slices.Min(counts) < 0 || total(counts) != rows {
		panic(misuse(op, ErrArgument, "the counts %v do not deal %d rows to %d members", counts, rows, d.GroupSize()))
	}
	parts := make([]*Tensor, len(counts))
	for to, count := range counts {
		if count > 0 {
			parts[to] = t.Narrow(0, total(counts[:to]), count)
		}
	}
	return parts
}

func total(counts []int) (sum int) {
	for _, count := range counts {
		sum += count
	}
	return sum
}

// offer is what one member lets another read: contiguous elements in its own memory, or none.
type offer struct {
	View
	isSet bool
}

func rowsOf(offers []offer) []int {
	counts := make([]int, len(offers))
	for from, o := range offers {
		if o.isSet {
			counts[from] = o.Shape[0]
		}
	}
	return counts
}

// send offers each member its part, unless that is nil. It returns what receive makes of all that is offered here.
func (d *Device) send(op string, parts []*Tensor, receive func(op string, offers []offer) *Tensor) *Tensor {
	defer d.leave(d.enter())
	offers := make([]offer, len(parts))
	for to, part := range parts {
		switch first := slices.Index(parts, part); {
		case part == nil:
		case first < to:
			offers[to] = offers[first]
		case part.device != d:
			panic(misuse(op, ErrArgument, "the tensor is on another device"))
		case part.storage.size == 0: // borrowed, and so perhaps still on its way
			offers[to] = offer{part.emptyLike().set(part).whole(), true}
		default:
			offers[to] = offer{part.whole(), true}
		}
	}
	must(op, d.backend.Sync())
	result := receive(op, exchange(d, op, offers))
	// The parts must last until every member has copied them.
	must(op, d.backend.Sync())
	exchange(d, op, make([]struct{}, len(parts)))
	if result != nil {
		result.Keep()
	}
	return result
}

// setOffers drops the empty offers, and checks that the rest agree in dtype, and in shape from an axis on.
func setOffers(op string, offers []offer, axis int) []offer {
	offers = slices.DeleteFunc(slices.Clone(offers), func(o offer) bool { return !o.isSet })
	for _, o := range offers {
		first := offers[0]
		if o.DType != first.DType {
			panic(dtypeError(op, "one dtype on all the devices", first.DType, o.DType))
		}
		if len(o.Shape) != len(first.Shape) || len(o.Shape) > 0 && !slices.Equal(o.Shape[axis:], first.Shape[axis:]) {
			panic(shapeError(op, fmt.Sprintf("shapes that agree from axis %d on", axis), first.Shape, o.Shape))
		}
	}
	return offers
}

// fetch copies some of an offer's elements, from first on, into all of the contiguous t.
func (t *Tensor) fetch(o offer, first int) *Tensor {
	dst := t.dense(t.Len())
	t.device.backend.CopyFromPeer(dst, View{o.Buffer, o.DType, o.Offset + first, dst.Shape, dst.Strides})
	return t
}

func (d *Device) catOffers(op string, offers []offer) *Tensor {
	switch offers = setOffers(op, offers, 1); len(offers) {
	case 0:
		return nil
	case 1:
		return d.empty(offers[0].DType, offers[0].Shape...).fetch(offers[0], 0)
	}
	counts := rowsOf(offers)
	result := d.empty(offers[0].DType, with(offers[0].Shape, 0, total(counts))...)
	for i, o := range offers {
		result.Narrow(0, total(counts[:i]), counts[i]).fetch(o, 0)
	}
	return result
}

// termElements is how much of another member's term a sum holds at once. A Hessian may not fit a card three times.
const termElements = 1 << 24

func (d *Device) sumOffers(op string, offers []offer) *Tensor {
	if offers = setOffers(op, offers, 0); len(offers) == 0 {
		return nil
	}
	sum := d.catOffers(op, offers[:1])
	for _, o := range offers[1:] {
		for first := 0; first < sum.Len(); first += termElements {
			term := d.empty(sum.dtype, min(termElements, sum.Len()-first)).fetch(o, first)
			sum.Reshape(-1).Narrow(0, first, term.Len()).update(OpAdd, term)
			term.Free()
		}
	}
	return sum
}
