package tensor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// The kinds of misuse, for errors.Is. A device fault wraps the back end's own error instead.
var (
	ErrShape    = errors.New("wrong shape")
	ErrDType    = errors.New("wrong dtype")
	ErrArgument = errors.New("wrong argument")
	ErrFreed    = errors.New("used after it was freed")
	ErrGradient = errors.New("cannot differentiate")
)

// Error is what an op panics with, and what Device.Scope returns in its place.
type Error struct {
	Op string
	// Shapes or DTypes are those of the operands at fault, in the order of the call.
	Shapes [][]int
	DTypes []DType
	Err    error
}

func (e *Error) Error() string {
	var operands []string
	for _, shape := range e.Shapes {
		operands = append(operands, fmt.Sprint(shape))
	}
	for _, dtype := range e.DTypes {
		operands = append(operands, dtype.String())
	}
	message := fmt.Sprintf("tensor %s: %v", e.Op, e.Err)
	if len(operands) > 0 {
		message += ": got " + strings.Join(operands, " and ")
	}
	return message
}

func (e *Error) Unwrap() error { return e.Err }

func misuse(op string, kind error, format string, args ...any) *Error {
	return &Error{Op: op, Err: fmt.Errorf("%w: %s", kind, fmt.Sprintf(format, args...))}
}

func shapeError(op, want string, shapes ...[]int) *Error {
	err := misuse(op, ErrShape, "want %s", want)
	for _, shape := range shapes {
		err.Shapes = append(err.Shapes, slices.Clone(shape))
	}
	return err
}

func dtypeError(op, want string, got ...DType) *Error {
	err := misuse(op, ErrDType, "want %s", want)
	err.DTypes = got
	return err
}

// must reports a back end's fault.
func must(op string, err error) {
	if err != nil {
		panic(&Error{Op: op, Err: err})
	}
}

// checkLive refuses tensors that are nil, freed or on different devices.
func checkLive(op string, tensors ...*Tensor) {
	for _, t := range tensors {
		switch {
		case t == nil:
			panic(misuse(op, ErrArgument, "the tensor is nil"))
		case t.storage == nil:
			panic(misuse(op, ErrFreed, "%v (Keep lets a tensor outlive its scope)", t))
		case t.device != tensors[0].device:
			panic(misuse(op, ErrArgument, "the tensors are on different devices"))
		}
	}
}

func checkSameDType(op string, tensors ...*Tensor) {
	checkLive(op, tensors...)
	for _, t := range tensors {
		if t.dtype != tensors[0].dtype {
			panic(dtypeError(op, "one dtype", tensors[0].dtype, t.dtype))
		}
	}
}

// checkFloat refuses anything but live tensors of one float dtype.
func checkFloat(op string, tensors ...*Tensor) {
	checkSameDType(op, tensors...)
	if !tensors[0].dtype.IsFloat() {
		panic(dtypeError(op, "floats", tensors[0].dtype))
	}
}

func checkSameShape(op string, a, b *Tensor) {
	if !slices.Equal(a.shape, b.shape) {
		panic(shapeError(op, "equal shapes", a.shape, b.shape))
	}
}

// checkConstant refuses an operand that the op has no gradient for, so that the graph is never cut silently.
func checkConstant(op, role string, t *Tensor) {
	checkLive(op, t)
	if t.device.recording && t.NeedsGrad() {
		panic(misuse(op, ErrGradient, "%s must be a constant, but needs gradients", role))
	}
}
