package jinja

import (
	"cmp"
	"math"
	"slices"
	"strings"
)

// operate applies an arithmetic operator, or ~.
func operate(operator string, left, right any) any {
	switch {
	case operator == "~":
		return str(left) + str(right)
	case operator == "%" && isString(left):
		return percentFormat(text(left), right)
	case isNumber(left) && isNumber(right):
		return calculate(operator, left, right)
	case operator == "+" && is[string](left) && is[string](right):
		return text(left) + text(right)
	case operator == "+" && isString(left) && isString(right):
		return escape(left) + escape(right)
	case operator == "+" && areSameSequenceType(left, right):
		return sameTypeAs(left, append(iterate(left), iterate(right)...))
	case operator == "*" && isString(left):
		return strings.Repeat(text(left), max(0, integer(right)))
	case operator == "*" && isSequence(left):
		return sameTypeAs(left, slices.Repeat(iterate(left), max(0, integer(right))))
	case operator == "*" && is[int](left) && isSequence(right):
		return operate("*", right, left)
	}
	panic(failf("cannot apply %s to %s and %s", operator, describe(left), describe(right)))
}

func isSequence(value any) bool { return isString(value) || is[[]any](value) || is[tuple](value) }

func areSameSequenceType(a, b any) bool {
	return is[[]any](a) && is[[]any](b) || is[tuple](a) && is[tuple](b)
}

// sameTypeAs gives items the type of a sequence.
func sameTypeAs(sequence any, items []any) any {
	switch {
	case isString(sequence):
		return strings.Join(mapped(items, text), "")
	case is[tuple](sequence):
		return tuple(items)
	}
	return items
}

// calculate is exact for integers up to 2^53, and refuses larger ones.
func calculate(operator string, left, right any) any {
	a, b := float(left), float(right)
	if b == 0 && (operator == "/" || operator == "//" || operator == "%") {
		panic(failf("division by zero"))
	}
	var result float64
	switch operator {
	case "+":
		result = a + b
	case "-":
		result = a - b
	case "*":
		result = a * b
	case "/":
		return a / b
	case "//":
		result = math.Floor(a / b)
	case "%":
		if result = math.Mod(a, b); result != 0 && (result < 0) != (b < 0) {
			result += b
		}
		result = math.Copysign(result, b)
	case "**":
		result = math.Pow(a, b)
	}
	if is[float64](left) || is[float64](right) || operator == "**" && b < 0 {
		return result
	}
	if max(math.Abs(a), math.Abs(b), math.Abs(result)) >= 1<<53 {
		panic(unsupported("arithmetic on integers of more than 53 bits"))
	}
	return int(result)
}

// applyComparison applies a comparison operator.
func applyComparison(operator string, left, right any) bool {
	switch operator {
	case "==":
		return equal(left, right)
	case "!=":
		return !equal(left, right)
	case "in":
		return contains(right, left)
	case "not in":
		return !contains(right, left)
	}
	order := compare(left, right)
	return order < 0 && operator[0] == '<' || order > 0 && operator[0] == '>' || order == 0 && len(operator) == 2
}

func equal(a, b any) bool {
	switch {
	case isNumber(a) && isNumber(b), isString(a) && isString(b):
		return compare(a, b) == 0
	case areSameSequenceType(a, b):
		return slices.EqualFunc(iterate(a), iterate(b), equal)
	case is[*Dict](a) && is[*Dict](b):
		for key, value := range a.(*Dict).All() {
			if other, found := b.(*Dict).Get(key); !found || !equal(value, other) {
				return false
			}
		}
		return length(a) == length(b)
	}
	return a == nil && b == nil || is[undefined](a) && is[undefined](b)
}

func compare(a, b any) int {
	switch {
	case isNumber(a) && isNumber(b):
		return cmp.Compare(float(a), float(b))
	case isString(a) && isString(b):
		return strings.Compare(text(a), text(b))
	case areSameSequenceType(a, b):
		return slices.CompareFunc(iterate(a), iterate(b), compare)
	}
	panic(failf("cannot order %s and %s", describe(a), describe(b)))
}

func contains(container, value any) bool {
	if isString(container) {
		return strings.Contains(text(container), text(value))
	}
	if dict, isDict := container.(*Dict); isDict {
		_, found := dict.Get(value)
		return found
	}
	return slices.ContainsFunc(iterate(container), func(item any) bool { return equal(item, value) })
}

func call(callee any, arguments Arguments) any { return as[Function](callee, "a function")(arguments) }

// attribute is target.name, which prefers a method to a key. item is target[key], which prefers the key.
func attribute(target any, name string) any {
	if method := methodOf(target, name); method != nil {
		return method
	}
	return item(target, name)
}

func item(target, key any) any {
	switch target := target.(type) {
	case undefined:
		panic(failf("cannot look up %s in %s", describe(key), describe(target)))
	case namespace:
		return item(target.Dict, key)
	case *loop:
		return target.field(str(key))
	case *Dict:
		if value, found := target.Get(key); found {
			return value
		}
	}
	if index, isIndex := key.(int); isIndex && isSequence(target) {
		if items, _ := elements(target); -len(items) <= index && index < len(items) {
			return items[(index+len(items))%len(items)]
		}
	}
	if method := methodOf(target, str(key)); method != nil {
		return method
	}
	return undefined(str(key))
}

func (l *loop) field(name string) any {
	left := len(l.items) - l.index - 1
	switch name {
	case "index":
		return l.index + 1
	case "index0":
		return l.index
	case "revindex":
		return left + 1
	case "revindex0":
		return left
	case "first":
		return l.index == 0
	case "last":
		return left == 0
	case "length":
		return len(l.items)
	case "previtem":
		return item(l.items[:l.index], -1)
	case "nextitem":
		return item(l.items, l.index+1)
	case "cycle":
		return Function(func(a Arguments) any { return item(a.positional, l.index%max(1, len(a.positional))) })
	}
	return undefined("loop." + name)
}

// slice is target[start:stop:step]. A bound that is left out is nil.
func slice(target, start, stop, step any) any {
	if !isSequence(target) {
		panic(failf("cannot slice %s", describe(target)))
	}
	if isString(target) {
		return string(sliceOf([]rune(text(target)), start, stop, step))
	}
	return sameTypeAs(target, sliceOf(iterate(target), start, stop, step))
}

func sliceOf[T any](items []T, start, stop, step any) []T {
	stride := 1
	if step != nil {
		stride = integer(step)
	}
	if stride == 0 {
		panic(failf("the step of a slice is 0"))
	}
	first, last := 0, len(items)
	if stride < 0 {
		first, last = len(items)-1, -1
	}
	position := func(bound any, fallback int) int {
		if bound == nil {
			return fallback
		}
		index := integer(bound)
		if index < 0 {
			index += len(items)
		}
		return max(min(first, last), min(index, max(first, last)))
	}
	var result []T
	end := position(stop, last)
	for i := position(start, first); stride > 0 && i < end || stride < 0 && i > end; i += stride {
		result = append(result, items[i])
	}
	return result
}
