package tensor

// Rule maps the gradient of an op's result to one gradient per input, each of that input's
// shape and dtype, or nil where none is needed. It runs unrecorded and in a scope of its
// own, and may use only the tensors that the op saved.
type Rule func(grad *Tensor) []*Tensor

// gradientOf is a Rule for one input.
type gradientOf = func(grad *Tensor) *Tensor

// Tape is what one op keeps for its Rule.
type Tape struct {
	needs    []bool
	recorded bool
	scope    *scope
	saved    []*Tensor
}

// Needs reports whether the Rule has to give a gradient for the input at this index.
func (tape *Tape) Needs(input int) bool { return tape.needs[input] }

// Save returns t's values as a constant that lives until the Rule has run. Nothing is
// copied. When the op is not recorded its Rule never runs, and Save returns nil.
func (tape *Tape) Save(t *Tensor) *Tensor {
	if !tape.recorded {
		return nil
	}
	saved := t.Detach().moveTo(tape.scope)
	tape.saved = append(tape.saved, saved)
	return saved
}

// SaveFor is Save for a tensor that only one input's gradient uses. It returns nil if that is not needed.
func (tape *Tape) SaveFor(input int, t *Tensor) *Tensor {
	if !tape.needs[input] {
		return nil
	}
	return tape.Save(t)
}

// each makes a Rule of one function per input, and calls only those that are needed.
func (tape *Tape) each(rules ...gradientOf) Rule {
	return func(grad *Tensor) []*Tensor {
		grads := make([]*Tensor, len(rules))
		for input, rule := range rules {
			if tape.needs[input] {
				grads[input] = rule(grad)
			}
		}
		return grads
	}
}

// Apply runs a differentiable op; the built-in ones are defined this way too. forward
// computes the result from the inputs, unrecorded and in a scope of its own, and
// returns it with its Rule.
func Apply(name string, inputs []*Tensor, forward func(tape *Tape) (*Tensor, Rule)) *Tensor {
	if len(inputs) == 0 {
		panic(misuse(name, ErrArgument, "no inputs"))
	}
	checkLive(name, inputs...)
	d := inputs[0].device
	tape := &Tape{needs: make([]bool, len(inputs)), scope: d.enter()}
	defer d.leave(tape.scope)
	for i, input := range inputs {
		tape.needs[i] = d.recording && input.NeedsGrad()
		tape.recorded = tape.recorded || tape.needs[i]
	}

	var result *Tensor
	var rule Rule
	d.NoGrad(func() { result, rule = forward(tape) })
	checkLive(name, append([]*Tensor{result}, inputs...)...)
	result = result.Detach()
	if tape.recorded && result.dtype.IsFloat() {
		if rule == nil {
			panic(misuse(name, ErrGradient, "the op has no backward rule"))
		}
		result.record(name, inputs, tape.saved, rule)
	}
	return result.Keep()
}

// applyUnary is Apply for an op of one input.
func (t *Tensor) applyUnary(name string, forward func(tape *Tape) (*Tensor, gradientOf)) *Tensor {
	return Apply(name, []*Tensor{t}, func(tape *Tape) (*Tensor, Rule) {
		result, rule := forward(tape)
		return result, tape.each(rule)
	})
}

// node is a variable or a recorded op. It lives as long as its tensor or a later node refers to it.
type node struct {
	name       string
	order      int
	references int
	dtype      DType
	shape      []int

	variable bool
	grad     *Tensor // accumulated so far. A variable keeps it; an op has it for one backward pass

	inputs []*node // nil for an input that needs no gradient
	saved  []*Tensor
	rule   Rule // nil once it has run
}

func (t *Tensor) record(name string, inputs, saved []*Tensor, rule Rule) {
	t.device.recorded++
	t.node = &node{
		name: name, order: t.device.recorded, references: 1, dtype: t.dtype, shape: t.shape, saved: saved, rule: rule,
	}
	for _, input := range inputs {
		if input.node != nil {
			input.node.references++
		}
		t.node.inputs = append(t.node.inputs, input.node)
	}
	for _, s := range saved {
		s.moveTo(nil)
	}
}

func (n *node) release() {
	if n == nil {
		return
	}
	if n.references--; n.references == 0 {
		n.dropGrad()
		n.dropTape()
	}
}

func (n *node) dropGrad() {
	n.grad.Free()
	n.grad = nil
}

func (n *node) dropTape() {
	for _, saved := range n.saved {
		saved.Free()
	}
	for _, input := range n.inputs {
		input.release()
	}
	n.saved, n.inputs, n.rule = nil, nil, nil
}
