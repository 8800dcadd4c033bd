package jinja

import (
	"fmt"
	"iter"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// A value is nil (None), a bool, an int, a float64, a string, a []any, a *Dict, a Function, or one of these.
type (
	// undefined is a missing variable or field. It prints as nothing, and holds its name for error messages.
	undefined string
	// markup is a string that is marked as safe HTML. Adding it to another string escapes that one.
	markup string
	tuple  []any
	// generator is the result of a filter such as select. It is true even when it is empty.
	generator []any
	namespace struct{ *Dict }
	loop      struct {
		items []any
		index int
	}
)

// Dict is a Python dict, which keeps its keys in the order of their insertion. A nil one is empty.
type Dict struct {
	keys   []any
	values map[any]any
}

// hashed returns the comparable Go value that represents a key in the map.
func hashed(key any) any {
	switch key := key.(type) {
	case markup:
		return string(key)
	case tuple:
		return [1]string{repr(key)}
	case []any, generator, *Dict, Function:
		panic(failf("%s cannot be the key of a dict", describe(key)))
	}
	return key
}

// Get returns the value of a key.
func (d *Dict) Get(key any) (value any, found bool) {
	if d != nil {
		value, found = d.values[hashed(key)]
	}
	return value, found
}

// Set leaves a key that is present in its place.
func (d *Dict) Set(key, value any) {
	if d.values == nil {
		d.values = map[any]any{}
	}
	if _, found := d.Get(key); !found {
		d.keys = append(d.keys, key)
	}
	d.values[hashed(key)] = value
}

// Delete removes a key if it is present.
func (d *Dict) Delete(key string) {
	delete(d.values, key)
	d.keys = slices.DeleteFunc(d.keys, func(other any) bool { return equal(key, other) })
}

// Keys returns the keys in order. The caller must not change them.
func (d *Dict) Keys() []any {
	if d == nil {
		return nil
	}
	return d.keys
}

// All yields the keys and values in order.
func (d *Dict) All() iter.Seq2[any, any] {
	return func(yield func(any, any) bool) {
		for _, key := range d.Keys() {
			if !yield(key, d.values[hashed(key)]) {
				return
			}
		}
	}
}

// Clone returns a shallow copy.
func (d *Dict) Clone() *Dict { return newDictFrom(Arguments{named: d}) }

// items is Python's dict.items().
func (d *Dict) items() []any {
	return mapped(d.Keys(), func(key any) any { return tuple{key, d.values[hashed(key)]} })
}

func is[T any](value any) bool {
	_, matches := value.(T)
	return matches
}

// as fails unless the value is a T, which wanted names.
func as[T any](value any, wanted string) T {
	result, matches := value.(T)
	if !matches {
		panic(failf("expected %s, found %s", wanted, describe(value)))
	}
	return result
}

func describe(value any) string {
	if name, isUndefined := value.(undefined); isUndefined {
		return fmt.Sprintf("%s, which is undefined", name)
	}
	return fmt.Sprintf("%.40s", repr(value))
}

func isString(value any) bool { return is[string](value) || is[markup](value) }
func isNumber(value any) bool { return is[int](value) || is[float64](value) || is[bool](value) }

// text fails unless the value is a string. str takes anything.
func text(value any) string {
	if safe, isMarkup := value.(markup); isMarkup {
		return string(safe)
	}
	return as[string](value, "a string")
}

func integer(value any) int {
	switch value {
	case true:
		return 1
	case false:
		return 0
	}
	return as[int](value, "an integer")
}

func float(value any) float64 {
	if is[int](value) || is[bool](value) {
		return float64(integer(value))
	}
	return as[float64](value, "a number")
}

func isTrue(value any) bool {
	switch value.(type) {
	case nil:
		return false
	case bool, int, float64:
		return float(value) != 0
	case string, markup:
		return text(value) != ""
	case undefined, []any, tuple, *Dict:
		return length(value) > 0
	}
	return true
}

func mapped[From, To any](items []From, convert func(From) To) []To {
	results := make([]To, len(items))
	for i, item := range items {
		results[i] = convert(item)
	}
	return results
}

func list[T any](items []T) []any { return mapped(items, func(item T) any { return item }) }

// elements returns what a loop over the value would see. The caller must not change them.
func elements(value any) (items []any, isIterable bool) {
	switch value := value.(type) {
	case undefined:
		return nil, true
	case []any:
		return value, true
	case tuple:
		return value, true
	case generator:
		return value, true
	case *Dict:
		return value.keys, true
	case string, markup:
		return list(strings.Split(text(value), "")), true
	}
	return nil, false
}

// iterate returns a copy of a value's elements.
func iterate(value any) []any {
	items, isIterable := elements(value)
	if !isIterable {
		panic(failf("cannot iterate over %s", describe(value)))
	}
	return slices.Clone(items)
}

func length(value any) int {
	if isString(value) {
		return characterCount(text(value))
	}
	items, isIterable := elements(value)
	if !isIterable {
		panic(failf("cannot take the length of %s", describe(value)))
	}
	return len(items)
}

func unpack(value any, count int) []any {
	items := iterate(value)
	if len(items) != count {
		panic(failf("expected %d values to unpack, found %d", count, len(items)))
	}
	return items
}

// str is Python's str().
func str(value any) string {
	switch value.(type) {
	case undefined:
		return ""
	case string, markup:
		return text(value)
	}
	return repr(value)
}

// repr is Python's repr().
func repr(value any) string {
	joined := func(items []any) string { return strings.Join(mapped(items, repr), ", ") }
	switch value := value.(type) {
	case nil:
		return "None"
	case undefined:
		return "Undefined"
	case bool:
		return capitalize(strconv.FormatBool(value))
	case int:
		return strconv.Itoa(value)
	case float64:
		return reprFloat(value)
	case string, markup:
		return reprString(text(value))
	case []any:
		return "[" + joined(value) + "]"
	case tuple:
		if len(value) == 1 {
			return "(" + joined(value) + ",)"
		}
		return "(" + joined(value) + ")"
	case *Dict:
		entry := func(key any) string { return repr(key) + ": " + repr(value.values[hashed(key)]) }
		return "{" + strings.Join(mapped(value.keys, entry), ", ") + "}"
	}
	return "<object>" // Python prints an address, which differs from run to run
}

func reprFloat(value float64) string {
	size := math.Abs(value)
	if size != 0 && !(1e-4 <= size && size < 1e16) {
		return strings.ToLower(strings.TrimPrefix(strconv.FormatFloat(value, 'e', -1, 64), "+"))
	}
	digits := strconv.FormatFloat(value, 'f', -1, 64)
	if !strings.Contains(digits, ".") {
		digits += ".0"
	}
	return digits
}

func reprString(value string) string {
	quote := '\''
	if strings.Contains(value, "'") && !strings.Contains(value, `"`) {
		quote = '"'
	}
	var body strings.Builder
	for _, character := range value {
		switch {
		case character == quote || character == '\\':
			body.WriteString(`\` + string(character))
		case unicode.IsPrint(character):
			body.WriteRune(character)
		case character <= 0xFF && !strings.ContainsRune("\n\r\t", character):
			fmt.Fprintf(&body, `\x%02x`, character)
		default:
			body.WriteString(strings.Trim(strconv.QuoteRuneToASCII(character), "'"))
		}
	}
	return string(quote) + body.String() + string(quote)
}
