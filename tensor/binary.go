package tensor

func commonShape(op string, a, b []int) []int {
	shape, ok := broadcastShapes(a, b)
	if !ok {
		panic(shapeError(op, "shapes that broadcast", a, b))
	}
	return shape
}

func checkNumbers(op string, a, b *Tensor) {
	checkSameDType(op, a, b)
	if a.dtype == Bool {
		panic(dtypeError(op, "floats or I32", a.dtype, b.dtype))
	}
}

func unchanged(grad *Tensor) *Tensor { return grad }

// summedTo undoes broadcasting in an operand's gradient.
func summedTo(shape []int, rule gradientOf) gradientOf {
	return func(grad *Tensor) *Tensor { return rule(grad).sumTo(shape) }
}

// binary broadcasts two operands of one dtype and applies op.
func binary(
	name string, op BinaryOp, a, b *Tensor, rules func(tape *Tape, result *Tensor) (left, right gradientOf),
) *Tensor {
	checkNumbers(name, a, b)
	shape := commonShape(name, a.shape, b.shape)
	return Apply(name, []*Tensor{a, b}, func(tape *Tape) (*Tensor, Rule) {
		result := a.device.empty(a.dtype, shape...).setBinary(op, a, b)
		left, right := rules(tape, result)
		return result, tape.each(summedTo(a.shape, left), summedTo(b.shape, right))
	})
}

// Add returns t + other. Like all binary ops it broadcasts by NumPy's rule and wants one dtype.
func (t *Tensor) Add(other *Tensor) *Tensor {
	return binary("Add", OpAdd, t, other, func(*Tape, *Tensor) (left, right gradientOf) { return unchanged, unchanged })
}

// Sub returns t - other.
func (t *Tensor) Sub(other *Tensor) *Tensor {
	return binary("Sub", OpSub, t, other, func(*Tape, *Tensor) (left, right gradientOf) {
		return unchanged, (*Tensor).Neg
	})
}

// Mul returns t * other, element by element.
func (t *Tensor) Mul(other *Tensor) *Tensor {
	return binary("Mul", OpMul, t, other, func(tape *Tape, _ *Tensor) (left, right gradientOf) {
		return tape.SaveFor(0, other).Mul, tape.SaveFor(1, t).Mul
	})
}

// Div returns t / other, for floats.
func (t *Tensor) Div(other *Tensor) *Tensor {
	checkFloat("Div", t, other)
	return binary("Div", OpDiv, t, other, func(tape *Tape, result *Tensor) (left, right gradientOf) {
		divisor, quotient := tape.Save(other), tape.SaveFor(1, result)
		left = func(grad *Tensor) *Tensor { return grad.Div(divisor) }
		right = func(grad *Tensor) *Tensor { return grad.Neg().update(OpMul, quotient).update(OpDiv, divisor) }
		return left, right
	})
}

// Minimum returns the smaller of each pair. A tie shares the gradient evenly.
func (t *Tensor) Minimum(other *Tensor) *Tensor {
	return choose("Minimum", OpMin, t, other, (*Tensor).Greater)
}

// Maximum returns the larger of each pair. A tie shares the gradient evenly.
func (t *Tensor) Maximum(other *Tensor) *Tensor {
	return choose("Maximum", OpMax, t, other, (*Tensor).Less)
}

func choose(name string, op BinaryOp, a, b *Tensor, loses func(own, rival *Tensor) *Tensor) *Tensor {
	share := func(own, rival *Tensor) gradientOf {
		return func(grad *Tensor) *Tensor {
			return Where(loses(own, rival), grad.scalar(0), Where(own.Equal(rival), grad.MulScalar(0.5), grad))
		}
	}
	return binary(name, op, a, b, func(tape *Tape, _ *Tensor) (left, right gradientOf) {
		first, second := tape.Save(a), tape.Save(b)
		return share(first, second), share(second, first)
	})
}

// Equal returns t == other as Bool.
func (t *Tensor) Equal(other *Tensor) *Tensor { return compare("Equal", OpEqual, t, other, false) }

// Less returns t < other as Bool.
func (t *Tensor) Less(other *Tensor) *Tensor { return compare("Less", OpLess, t, other, false) }

// LessEqual returns t <= other as Bool.
func (t *Tensor) LessEqual(other *Tensor) *Tensor {
	return compare("LessEqual", OpLessEqual, t, other, false)
}

// Greater returns t > other as Bool.
func (t *Tensor) Greater(other *Tensor) *Tensor { return compare("Greater", OpLess, t, other, true) }

// GreaterEqual returns t >= other as Bool.
func (t *Tensor) GreaterEqual(other *Tensor) *Tensor {
	return compare("GreaterEqual", OpLessEqual, t, other, true)
}

func compare(name string, op BinaryOp, a, b *Tensor, swapped bool) *Tensor {
	checkNumbers(name, a, b)
	result := a.device.empty(Bool, commonShape(name, a.shape, b.shape)...)
	if swapped {
		a, b = b, a
	}
	return result.setBinary(op, a, b)
}

// Where takes a where the Bool condition holds and b elsewhere. All three broadcast.
func Where(condition, a, b *Tensor) *Tensor {
	checkLive("Where", condition)
	checkSameDType("Where", a, b)
	if condition.dtype != Bool {
		panic(dtypeError("Where", "a Bool condition", condition.dtype))
	}
	shape := commonShape("Where", condition.shape, commonShape("Where", a.shape, b.shape))
	return Apply("Where", []*Tensor{condition, a, b}, func(tape *Tape) (*Tensor, Rule) {
		d, mask := a.device, tape.Save(condition)
		result := d.empty(a.dtype, shape...)
		result.elementwise(func(v []View) { d.backend.Where(v[0], v[1], v[2], v[3]) }, condition, a, b)
		return result, tape.each(nil,
			summedTo(a.shape, func(grad *Tensor) *Tensor { return Where(mask, grad, grad.scalar(0)) }),
			summedTo(b.shape, func(grad *Tensor) *Tensor { return Where(mask, grad.scalar(0), grad) }))
	})
}
