package tensor

import "slices"

// Variable returns a leaf that starts at t's values and accumulates gradients. Nothing is
// copied until an optimizer changes it, and t never changes.
func (t *Tensor) Variable() *Tensor {
	checkFloat("Variable", t)
	leaf := t.Detach()
	leaf.record("Variable", nil, nil, nil)
	leaf.node.variable = true
	return leaf
}

// NeedsGrad reports whether t is a variable or the result of a recorded op.
func (t *Tensor) NeedsGrad() bool { return t.node != nil }

// Grad returns the gradient that a variable has accumulated, as a constant of the current
// scope, or nil if it has none.
func (t *Tensor) Grad() *Tensor {
	checkVariable("Grad", t)
	if t.node.grad == nil {
		return nil
	}
	return t.node.grad.Detach()
}

// ZeroGrad drops a variable's gradient.
func (t *Tensor) ZeroGrad() {
	checkVariable("ZeroGrad", t)
	t.node.dropGrad()
}

func checkVariable(op string, t *Tensor) {
	checkLive(op, t)
	if t.node == nil || !t.node.variable {
		panic(misuse(op, ErrGradient, "%v is not a variable", t))
	}
}

// Backward adds the gradient of t, which has one element, to each variable that t was
// computed from. It frees the tape as it goes, so it runs once per forward pass.
func (t *Tensor) Backward() {
	checkFloat("Backward", t)
	if t.Len() != 1 {
		panic(shapeError("Backward", "one element, or a gradient through BackwardWith", t.shape))
	}
	one := t.device.Full(t.dtype, 1, t.shape...)
	defer one.Free()
	t.BackwardWith(one)
}

// BackwardWith is Backward for a tensor of any shape, given the gradient of a loss with respect to it.
func (t *Tensor) BackwardWith(grad *Tensor) {
	checkFloat("Backward", t, grad)
	checkSameShape("Backward", t, grad)
	if !t.NeedsGrad() {
		panic(misuse("Backward", ErrGradient, "%v was not computed from a variable with recording on", t))
	}
	d := t.device
	ops := t.node.history()
	for _, op := range ops {
		op.references++
	}
	defer func() {
		for _, op := range ops {
			op.dropGrad()
			op.release()
		}
	}()
	d.NoGrad(func() {
		t.node.accumulate(grad.Detach())
		for _, op := range ops {
			op.propagate(d)
		}
	})
}

// history lists the ops that n depends on, latest first, which puts each after all its users.
func (n *node) history() []*node {
	var ops []*node
	seen := map[*node]bool{}
	for pending := []*node{n}; len(pending) > 0; pending = pending[1:] {
		next := pending[0]
		if next == nil || next.variable || seen[next] {
			continue
		}
		if next.rule == nil {
			panic(misuse("Backward", ErrGradient, "an earlier backward pass freed the tape of %s", next.name))
		}
		seen[next] = true
		ops = append(ops, next)
		pending = append(pending, next.inputs...)
	}
	slices.SortFunc(ops, func(a, b *node) int { return b.order - a.order })
	return ops
}

// propagate passes an op's gradient on to its inputs and frees its tape.
func (n *node) propagate(d *Device) {
	defer d.leave(d.enter())
	grads := n.runRule(d)
	n.dropGrad()
	for i, input := range n.inputs {
		if input != nil {
			input.accumulate(grads[i])
		}
	}
	n.dropTape()
}

// runRule returns the rule's checked gradients, with its temporaries gone so that accumulate can add in place.
func (n *node) runRule(d *Device) []*Tensor {
	defer d.leave(d.enter())
	op := n.name + " backward"
	grads := n.rule(n.grad.Detach())
	if len(grads) != len(n.inputs) {
		panic(misuse(op, ErrGradient, "%d gradients for %d inputs", len(grads), len(n.inputs)))
	}
	kept := make([]*Tensor, len(grads))
	for i, input := range n.inputs {
		if input == nil {
			continue
		}
		if grads[i] == nil {
			panic(misuse(op, ErrGradient, "no gradient for input %d", i))
		}
		checkLive(op, n.grad, grads[i])
		if !slices.Equal(grads[i].shape, input.shape) {
			panic(shapeError(op, "a gradient of its input's shape", grads[i].shape, input.shape))
		}
		if grads[i].dtype != input.dtype {
			panic(dtypeError(op, "a gradient of its input's dtype", grads[i].dtype, input.dtype))
		}
		kept[i] = grads[i].Detach().Keep()
	}
	return kept
}

// accumulate takes over grad and adds it to the node's gradient, in place where it can.
func (n *node) accumulate(grad *Tensor) {
	if n.grad == nil {
		n.grad = grad.moveTo(nil)
		return
	}
	defer grad.Free()
	var sum *Tensor
	switch {
	case n.grad.writable():
		sum = n.grad.Detach()
	case grad.writable():
		sum = grad.Detach()
	default:
		sum = grad.emptyLike()
	}
	sum.setBinary(OpAdd, n.grad, grad)
	n.grad.Free()
	n.grad = sum.moveTo(nil)
}
